/* A function that is both called and used as a template: its bytes
   are copied elsewhere and run, with their count kept as a plain number. */
#include "asm.h"

function stencil
	mov %rdi, %rax
	test %esi, %esi
	jz .Lusual
	not %rax
.Lusual:
	imul $29, %rax, %rax
	inc %rax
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
