#include "asm.h"

function foreign
	.cfi_personality 0x1b, personality
	.cfi_lsda 0x1b, .Lprivate_table
.Lforeign:
	bti	c
	enter
	cbz	w1, 1f
	add	x0, x0, #3
1:	blr	x2
.Lreturn:
	leave
	ret
endfunction foreign

/* An expression gives the frame's address: sp + 16. No rule can name the program counter here. */
entry by_counter
	enter
	.cfi_escape 0x0f, 2, 0x8f, 16
	blr	x2
	.cfi_def_cfa sp, 16
	leave
	ret
endfunction by_counter

	.section .rodata
	.p2align 2
.Lprivate_table:
	.long .Lreturn - .Lforeign
