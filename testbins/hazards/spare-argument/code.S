/* A private convention with an argument in %r11, which passes through a function that knows nothing of it. */
#include "asm.h"

function take
	save %rbx
	lea (%rdi,%r11), %rax
	restore %rbx
	ret
endfunction take

function relay
	save %rbx
	call *.Ltake(%rip)
	restore %rbx
	ret
endfunction relay

function give
	save %rbx
	mov %rsi, %r11
	call relay
	restore %rbx
	ret
endfunction give

	.data
	.p2align 3
.Ltake:
	.quad take
