#define WITHOUT_LANDING_PADS
#include "asm.h"

function switch_stack
	sub	sp, sp, #96
	.cfi_def_cfa_offset 96
	.irp number, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30
	str	x\number, [sp, #(\number - 19) * 8]
	.cfi_rel_offset x\number, (\number - 19) * 8
	.endr
	mov	x2, sp
	str	x2, [x0]
	mov	sp, x1
	.irp number, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30
	ldr	x\number, [sp, #(\number - 19) * 8]
	.cfi_restore x\number
	.endr
	add	sp, sp, #96
	.cfi_def_cfa_offset 0
	ret
endfunction switch_stack
