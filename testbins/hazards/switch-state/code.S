/* Switches whose cases use what the lookup leaves behind. */
#include "asm.h"

/* The cases add the index, which stays in its register, and one checks the table's address. */
function uses_registers
	and $3, %edi
	lea .Lfirst(%rip), %rdx
	movslq (%rdx,%rdi,4), %rax
	add %rdx, %rax
	jmp *%rax
.Lzero:
	lea 10(%rdi), %rax
	ret
.Lone:
	lea .Lfirst(%rip), %rax
	sub %rdx, %rax
	lea 20(%rax,%rdi), %rax
	ret
.Ltwo:
	lea 30(%rdi), %rax
	ret
.Lthree:
	lea 40(%rdi), %rax
	ret
endfunction uses_registers

/* One case reads the flags of the addition, whose sum is never zero. A comparison of the index would say that it is. */
function uses_flags
	and $3, %edi
	lea .Lsecond(%rip), %rdx
	movslq (%rdx,%rdi,4), %rax
	add %rdx, %rax
	jmp *%rax
.Lflags:
	mov $0, %eax
	setnz %al
	ret
.Lplain:
	mov %rdi, %rax
	ret
endfunction uses_flags

/* The same with a table of addresses, whose lookup leaves the flags alone. */
#ifndef __PIC__
function keeps_flags
	and $3, %edi
	cmp $3, %rdi
	jmp *.Lthird(,%rdi,8)
.Lkept:
	mov $0, %eax
	setnz %al
	ret
.Lother:
	mov %rdi, %rax
	ret
endfunction keeps_flags

	.section .rodata
	.p2align 3
.Lthird:
	.quad .Lother, .Lkept, .Lother, .Lother
#else
function keeps_flags
	nopl 0(%rax,%rax)
	jmp uses_flags
endfunction keeps_flags
#endif

	.section .rodata
	.p2align 2
.Lfirst:
	.long .Lzero - .Lfirst, .Lone - .Lfirst, .Ltwo - .Lfirst, .Lthree - .Lfirst
.Lsecond:
	.long .Lplain - .Lsecond, .Lflags - .Lsecond, .Lplain - .Lsecond, .Lplain - .Lsecond
