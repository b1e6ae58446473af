/* Each function has one return address in data. */
#include "asm.h"

.macro managed name
#ifdef __aarch64__
entry \name
	enter
	bl	collect
.L\name:
	leave
#else
function \name
	save %rbx
	call collect
.L\name:
	restore %rbx
#endif
	ret
endfunction \name
.endm

managed absolute
managed relative

	.data
	.p2align 3
	.globl absolute_site, relative_site
absolute_site:
	.quad .Labsolute

	.section .rodata
	.p2align 2
relative_site:
	.long .Lrelative - .
	/* Numbers that lead into code from their places, in which one word could pass for chance. */
	.rept 8192
	.long -4096
	.endr
