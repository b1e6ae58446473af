/* The loader writes addresses into these instructions, one of them within the first five bytes of its function. */
#include "asm.h"

function load_counter
	movabs $counter, %rax
	mov (%rax), %rax
	ret
endfunction load_counter

function call_absolute
	add $3, %rdi
	test %esi, %esi
	jz 1f
	neg %rdi
1:	movabs $triple, %rax
	jmp *%rax
endfunction call_absolute
