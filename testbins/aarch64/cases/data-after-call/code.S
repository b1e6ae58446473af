/* The callee finds its argument behind the call, and returns past it. */
//# sources: aarch64/support/driver
//# stays: step
#include "asm.h"

function add_next_word
	ldr	w1, [x30], #4
	add	x0, x0, x1
	ret
endfunction add_next_word

function step
	bti	c
	enter
	bl	add_next_word
	.inst	0x14000001
	leave
	ret
endfunction step
