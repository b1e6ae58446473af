/* The caller reads what a call has left in the link register, so the call has to be made. */
//# sources: aarch64/support/driver
//# moves: step
#include "asm.h"

function nothing
	add	x0, x0, x1
	ret
endfunction nothing

function step
	bti	c
	enter
	mov	x30, #0
	bl	nothing
	cmp	x30, #0
	cinc	x0, x0, ne
	leave
	ret
endfunction step
