/* Stands in for the C library's start files, which Debian 12 builds without landing pads. A loader enforces
   branch target identification only on a file whose every part has them. */
#include "asm.h"

	.weak main
function _start
	.hidden _start
	.cfi_undefined x30
	bti	c
	mov	x29, #0
	mov	x30, #0
	mov	x5, x0
	ldr	x1, [sp]
	add	x2, sp, #8
	mov	x6, sp
	adrp	x0, :got:main
	ldr	x0, [x0, :got_lo12:main]
	mov	x3, #0
	mov	x4, #0
	bl	__libc_start_main
	udf	#0
endfunction _start

	.data
	.p2align 3
	.globl __dso_handle
	.hidden __dso_handle
__dso_handle:
	.xword __dso_handle
