#define WITHOUT_LANDING_PADS
#include "asm.h"

.macro parent name, start
function \name
	enter
	add	x29, x0, #\start
	adr	x2, .Lback\name
	tst	x0, #3
	b.eq	.Lshared
	cbnz	w1, .Lrare
.Lback\name:
	mov	x0, x29
	leave
	ret
endfunction \name
.endm

	parent one, 100
	parent two, 200

.macro fragment
	.cfi_startproc
	.cfi_def_cfa_offset 16
	.cfi_offset x29, -16
	.cfi_offset x30, -8
.endm

	fragment
.Lshared:
	add	x29, x29, #1
	br	x2
	.cfi_endproc

	fragment
.Lrare:
	add	x0, x29, x29
	leave
	ret
	.cfi_endproc
