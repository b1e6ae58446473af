#define WITHOUT_LANDING_PADS
#include "asm.h"

function load
	ldr	x0, [x0]
	str	x19, [sp, #-16]!
	.cfi_def_cfa_offset 16
	.cfi_offset x19, -16
	mov	x19, x0
	cbz	x2, .Lusual
	sub	sp, sp, #32
	.cfi_adjust_cfa_offset 32
	ldur	x3, [x2, #-8]
	add	x19, x19, x3
	add	sp, sp, #32
	.cfi_adjust_cfa_offset -32
.Lusual:
	ldr	x3, [x1]
	add	x0, x19, x3
	ldr	x19, [sp], #16
	.cfi_def_cfa_offset 0
	.cfi_restore x19
	ret
endfunction load
