/* The end of a string is also the start of another function's jump table. */
#include "asm.h"

function last_letter
	lea .Ltable(%rip), %rax
	not %rdi
	movzbl (%rax,%rdi), %eax
	ret
endfunction last_letter

function choose
	and $1, %edi
	lea .Ltable(%rip), %rdx
	movslq (%rdx,%rdi,4), %rax
	add %rdx, %rax
	jmp *%rax
1:	lea 1(%rsi,%rsi,2), %rax
	ret
2:	lea 7(%rsi), %rax
	ret
endfunction choose

	.section .rodata
	.p2align 2
	.ascii "text"
.Ltable:
	.long 1b - .Ltable, 2b - .Ltable
