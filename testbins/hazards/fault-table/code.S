/* A load that may fault. The handler knows its address, and resumes at a label that no branch leads to. */
#include "asm.h"

function try_load
	xor %eax, %eax
	add $5, %rax
.Lload:
	add (%rdi), %rax
	ret
.Lrecover:
	mov $-1, %rax
	ret
endfunction try_load

	.section .rodata
	.p2align 2
	.globl fault_table
fault_table:
	.long .Lload - fault_table, .Lrecover - fault_table

/* A system call between two symbols, as in musl's cancellation points. */
	.text
function bracketed_kill
	mov $62, %eax
	.globl bracket_begin, bracket_end
bracket_begin:
	syscall
	nop
bracket_end:
	ret
endfunction bracketed_kill
