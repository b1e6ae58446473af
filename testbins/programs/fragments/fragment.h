/* A function whose rare path is a fragment with a name and an unwind entry of its own. */
#include "asm.h"

.macro split name, fragment, step, section=.text
	.section \section,"ax"
	.p2align 4
	.type \name, @function
\name:
	.cfi_startproc
	save %rbx
	lea \step(%rdi,%rdi,2), %rbx
	test %esi, %esi
	jnz \fragment
.Lback\@:
	mov %rbx, %rax
	restore %rbx
	ret
endfunction \name

	.section .text.unlikely,"ax"
	.type \fragment, @function
\fragment:
	.cfi_startproc
	.cfi_def_cfa_offset 16
	.cfi_offset %rbx, -16
	xor $\step, %rbx
	jmp .Lback\@
endfunction \fragment
.endm

/* Exports a pointer to a local function. */
.macro pointer name, target
	.data
	.p2align 3
	.globl \name
\name:
	.quad \target
.endm
