/* The mask allows eight entries, but the table has three. The words after it are data that look like more entries,
   and the code reads them through the table's own base address. */
#include "asm.h"

function masked
	and $7, %edi
	lea .Ltable(%rip), %rcx
	movslq (%rcx,%rdi,4), %rax
	add %rcx, %rax
	jmp *%rax
.Lzero:
	lea 10(%rsi), %rax
	ret
.Lone:
	lea (%rsi,%rsi,2), %rax
	ret
.Ltwo:
	movslq .Lafter(%rip), %rax
	add %rsi, %rax
	ret
endfunction masked

	.section .rodata
	.p2align 2
.Ltable:
	.long .Lzero - .Ltable, .Lone - .Ltable, .Ltwo - .Ltable
	.globl after_table
after_table:
.Lafter:
	.long .Lone - .Ltable, .Lzero - .Ltable, .Ltwo - .Ltable, .Lone - .Ltable, .Lone - .Ltable
