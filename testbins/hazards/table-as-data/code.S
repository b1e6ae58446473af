/* One table is both jumped through and read as numbers; another is shared by two functions whose frames differ. */
#include "asm.h"

function keeps_entry
	cmp $2, %edi
	ja .Lnone
	mov %edi, %edi
	lea .Lkept(%rip), %rcx
	movslq (%rcx,%rdi,4), %rdx
	lea (%rcx,%rdx), %rax
	jmp *%rax
.Lzero:
	lea 1(%rdx), %rax
	ret
.Lone:
	movslq 8(%rcx), %rax
	ret
.Ltwo:
	/* The jump's register holds the label's address. */
	sub %rcx, %rax
	ret
.Lnone:
	xor %eax, %eax
	ret
endfunction keeps_entry

function owner
	and $1, %edi
	lea .Lshared(%rip), %rcx
	movslq (%rcx,%rdi,4), %rax
	add %rcx, %rax
	jmp *%rax
.Ldouble:
	lea (%rsi,%rsi), %rax
	ret
.Ltriple:
	lea (%rsi,%rsi,2), %rax
	ret
endfunction owner

function borrower
	inc %rsi
	and $1, %edi
	lea .Lshared(%rip), %rcx
	movslq (%rcx,%rdi,4), %rax
	add %rcx, %rax
	jmp *%rax
endfunction borrower

	.section .rodata
	.p2align 2
.Lkept:
	.long .Lzero - .Lkept, .Lone - .Lkept, .Ltwo - .Lkept
.Lshared:
	.long .Ldouble - .Lshared, .Ltriple - .Lshared

	.globl kept_results
kept_results:
	.quad .Lzero - .Lkept + 1, .Ltwo - .Lkept, .Ltwo - .Lkept, 0
