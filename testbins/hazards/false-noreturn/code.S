/* Calls that look as if they never return, but do. */
#include "asm.h"

/* A local function that happens to have a famous name. */
	.p2align 4
	.type abort, @function
abort:
	.cfi_startproc
	lea 1(%rdi,%rdi), %rdi
	ret
endfunction abort

function after_abort
	test %esi, %esi
	jz 1f
	call abort
1:	lea 3(%rdi), %rax
	ret
endfunction after_abort

/* Ends with a call, whose return runs on into the next function. */
function ends_in_call
	add $10, %rdi
	call abort
endfunction ends_in_call

function follower, align=0
	lea 100(%rdi), %rax
	ret
endfunction follower

/* Goes on after traps, once a signal handler has stepped over them. */
function after_traps
	lea 1(%rdi), %rax
	int3
	add $2, %rax
	ud2
	add $4, %rax
	ret
endfunction after_traps
