/* Jumps to addresses computed from a label: into slots of equal size, and backwards into an unrolled loop. */
#include "asm.h"

function slots
	and $3, %edi
	lea 1f(%rip), %rax
	lea (%rax,%rdi,8), %rax
	jmp *%rax
	.p2align 3
1:	lea 1(%rsi), %rax
	ret
	.p2align 3
	lea (%rsi,%rsi), %rax
	ret
	.p2align 3
	lea 7(%rsi,%rsi,2), %rax
	ret
	.p2align 3
	lea 9(%rsi,%rsi,4), %rax
	ret
endfunction slots

function unrolled
	mov %rsi, %rax
	lea 1f(%rip), %rcx
	lea (%rdi,%rdi,2), %rdi
	sub %rdi, %rcx
	jmp *%rcx
	.rept 6
	inc %rax
	.endr
1:	ret
endfunction unrolled

/* A computed jump into the function's second instruction, within reach of a jump written at its entry. */
function near_entry
	xor %eax, %eax
1:	inc %eax
	dec %edi
	jz 2f
	lea 2f(%rip), %rcx
	sub $2f - 1b, %rcx
	jmp *%rcx
2:	ret
endfunction near_entry
