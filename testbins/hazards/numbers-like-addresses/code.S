/* The linker puts this section at 0x1000000, so the numbers in `main.c` equal addresses in it. */
#include "asm.h"

	.section .fixed, "ax"
function by_number
#ifdef __aarch64__
	bti	c
	add	x0, x0, x0, lsl #2
	ret
	.p2align 4
	add	x0, x0, #1
#else
	lea 1(%rdi,%rdi,4), %rax
	ret
	.p2align 4
	inc %rax
#endif
	ret
endfunction by_number
