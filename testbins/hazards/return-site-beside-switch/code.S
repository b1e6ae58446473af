/* A function forms a return address of its own. The cases of its switch are no labels that would explain that, although
   it also leaves by a pointer. */
#include "asm.h"

function dispatch
	save %rbx
	mov %rsi, %rbx
	and $1, %edi
	jmp *.Lcases(,%rdi,8)
1:	inc %rbx
2:	lea 3f(%rip), %rdi
	call expect
3:	mov %rbx, %rdi
	restore %rbx
	mov next(%rip), %rax
	jmp *%rax
endfunction dispatch

	.section .rodata
	.p2align 3
.Lcases:
	.quad 1b, 2b
