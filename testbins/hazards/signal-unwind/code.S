/* Faults happen at instructions that are not calls, at different stack depths, one of them the
   function's very first instruction; unwind rules must be exact at each of them. */
#include "asm.h"

function load
	mov (%rdi), %rax
	save %rbx
	mov %rax, %rbx
	test %rdx, %rdx
	jz .Lusual
	sub $32, %rsp
	.cfi_adjust_cfa_offset 32
	add -8(%rdx), %rbx
	add $32, %rsp
	.cfi_adjust_cfa_offset -32
.Lusual:
	add (%rsi), %rbx
	mov %rbx, %rax
	restore %rbx
	ret
endfunction load
