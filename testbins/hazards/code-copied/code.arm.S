#include "asm.h"

entry stencil
	cbz	w1, 1f
	mvn	x0, x0
1:	mov	x1, #29
	mul	x0, x0, x1
	add	x0, x0, #1
	ret
.Lend:
endfunction stencil

	.section .rodata
	.p2align 2
	.globl stencil_size
	.type stencil_size, @object
	.size stencil_size, 4
stencil_size:
	.long .Lend - stencil
