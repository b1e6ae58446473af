/* Functions that use a return address as data. */
#include "asm.h"

/* Finds a constant from its own address. */
function own_address
	call 1f
1:	.cfi_adjust_cfa_offset 8
	pop %rax
	.cfi_adjust_cfa_offset -8
	mov .Lconstant - 1b(%rax), %rax
	add %rdi, %rax
	ret
endfunction own_address
.Lconstant:
	.quad 0x1122334455

/* The same through a helper, as 32-bit code does. */
function fetch_pc
	mov (%rsp), %rcx
	ret
endfunction fetch_pc

function through_helper
	call fetch_pc
1:	mov .Lconstant - 1b(%rcx), %rax
	sub %rdi, %rax
	ret
endfunction through_helper

/* Takes its argument from the bytes after the call, and returns past them. */
function add_inline_word
	mov (%rsp), %rcx
	mov (%rcx), %eax
	add %rdi, %rax
	addq $4, (%rsp)
	ret
endfunction add_inline_word

/* The word decodes as four no-ops, which a rewriter might drop. */
function data_after_call
	call add_inline_word
	.long 0x90909090
	test %esi, %esi
	jz 1f
	mov %rax, %rdi
	call add_inline_word
	.long 0x000001e9
1:	ret
endfunction data_after_call

/* Returns to its caller's caller. */
function escape
	add $8, %rsp
	.cfi_adjust_cfa_offset -8
	lea 5(%rdi), %rax
	ret
endfunction escape

function left_early
	call escape
	ud2
endfunction left_early

/* Jumps by pushing an address and returning. */
function push_and_return
	lea 1f(%rip), %rax
	push %rax
	.cfi_adjust_cfa_offset 8
	ret
	.cfi_adjust_cfa_offset -8
1:	lea 77(%rdi), %rax
	ret
endfunction push_and_return
