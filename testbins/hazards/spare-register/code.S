/* Callers that keep %r11 across calls of code that they know to leave it alone, as GCC does with -fipa-ra. */
#include "asm.h"

/* A fast path with two ways into parts that have frames, so that its callers select one of them for a shared call. */
function two_exits
	lea 1(%rdi), %rax
	test $63, %dil
	jz 1f
	test $126, %dil
	jz 2f
	ret
1:	save %rbx
	add $100, %rax
	restore %rbx
	ret
2:	save %rbp
	add $200, %rax
	restore %rbp
	ret
endfunction two_exits

function other
	imul $1000, %rcx, %rcx
	ret
endfunction other

/* It neither names the register nor calls anything unknown. */
function closed
	save %rbx
	call two_exits
	restore %rbx
	ret
endfunction closed

/* It calls something unknown, but keeps the register. */
function saver
	save %r11
	call *.Lother(%rip)
	restore %r11
	ret
endfunction saver

function above_saver
	save %rbx
	call saver
	call two_exits
	restore %rbx
	ret
endfunction above_saver

/* It calls what its compiler knows through a register and the frame, as in the large code model. */
function forced
	save %rbx
	lea two_exits(%rip), %rbx
	call *%rbx
	save %rbx
	call *(%rsp)
	restore %rbx
	restore %rbx
	ret
endfunction forced

/* Its call through a pointer looks like that of a TLS descriptor. */
function described
	save %rbx
	lea .Lother(%rip), %rax
	call *(%rax)
	call two_exits
	restore %rbx
	ret
endfunction described

function holder
	save %rbx
	lea 7(%rdi), %r11
	call *.Lother(%rip)
	call two_exits
	mov %rax, %rbx
	call closed
	add %rax, %rbx
	call forced
	add %rax, %rbx
	call described
	add %rax, %rbx
	call above_saver
	add %rbx, %rax
	add %r11, %rax
	restore %rbx
	ret
endfunction holder

	.data
	.p2align 3
.Lother:
	.quad other
