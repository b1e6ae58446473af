/* Unusual ways to name a function, each of which must agree with its ordinary address. */
#include "asm.h"

.macro target name, step
function \name
.L\name:
	lea \step(%rdi,%rdi,2), %rax
	rol $3, %rax
	ret
endfunction \name
.endm

	target self_relative, 1
	target base_relative, 2
	target biased, 3
	target interior, 4
	target undescribed, 5

function address_by_form
	lea .Lself(%rip), %rax
	movslq (%rax), %rcx
	add %rcx, %rax
	mov %rax, (%rdi)
	lea .Lbase(%rip), %rax
	movslq .Lfrom_base(%rip), %rcx
	add %rcx, %rax
	mov %rax, 8(%rdi)
	lea .Lbiased - 3(%rip), %rax
	add $3, %rax
	mov %rax, 16(%rdi)
	mov .Linterior_pointer(%rip), %rax
	sub $5, %rax
	mov %rax, 24(%rdi)
	jmp .Lwithout_unwind_entry
endfunction address_by_form

.Lwithout_unwind_entry:
	lea .Lundescribed(%rip), %rax
	mov %rax, 32(%rdi)
	ret

	.section .rodata
	.p2align 2
.Lbase:
	.long 0
.Lself:
	.long .Lself_relative - .
.Lfrom_base:
	.long .Lbase_relative - .Lbase

	.data
	.p2align 3
.Linterior_pointer:
	.quad .Linterior + 5
