#include "asm.h"

	.p2align 4
	.globl managed
	.type managed, @function
managed:
.Lstart:
#ifdef __aarch64__
	stp	x29, x30, [sp, #-16]!
	b	1f
	udf	#0
1:	bl	collect
.Lsite:	ldp	x29, x30, [sp], #16
#else
	push %rbp
	jmp 1f
	ud2
1:	call collect
.Lsite:	pop %rbp
#endif
	ret
	.size managed, .-managed

	.section .rodata
	.globl site_modulo_16
site_modulo_16:
	.byte (.Lsite - .Lstart) % 16
