/* Flags and values below the stack pointer stay live across block borders, in a leaf,
   in a function that also makes a call, and across an indirect jump. */
#include "asm.h"

function compare
	mov %rdi, -8(%rsp)
	mov %rsi, -128(%rsp)
	cmp %rsi, %rdi
	je .Lequal
	jl .Lless
	seto %al
	movzbl %al, %eax
	adc $10, %rax
	jmp .Ljoin
.Lequal:
	setp %al
	movzbl %al, %eax
	adc $20, %rax
	jmp .Ljoin
.Lless:
	seto %al
	movzbl %al, %eax
	adc $30, %rax
.Ljoin:
	add -8(%rsp), %rax
	xor -128(%rsp), %rax
	ret
endfunction compare

function with_call
	test %rdx, %rdx
	jnz .Lcall
	mov %rdi, -8(%rsp)
	mov %rsi, -16(%rsp)
	test $1, %dil
	jz .Leven
	incq -16(%rsp)
.Leven:
	mov -8(%rsp), %rax
	add -16(%rsp), %rax
	ret
.Lcall:
	push %rax
	.cfi_adjust_cfa_offset 8
	call compare
	pop %rcx
	.cfi_adjust_cfa_offset -8
	ret
endfunction with_call

function across_table
	mov %rdi, -8(%rsp)
	lea .Ltable(%rip), %rcx
	movslq (%rcx,%rdx,4), %rax
	add %rcx, %rax
	cmp %rsi, %rdi
	jmp *%rax
.Lzero:
	mov -8(%rsp), %rax
	adc $0, %rax
	ret
.Lone:
	mov -8(%rsp), %rax
	adc $1, %rax
	ret
.Ltwo:
	mov -8(%rsp), %rax
	adc $2, %rax
	ret
endfunction across_table

	.section .rodata
	.p2align 2
.Ltable:
	.long .Lzero - .Ltable, .Lone - .Ltable, .Ltwo - .Ltable
