/* The callee lies so far away that the linker itself adds veneers in both directions. */
//# sources: aarch64/support/driver
//# flags: -Wl,-T,far.ld
//# moves: step distant
#include "asm.h"

function near
	bti	c
	ror	x0, x0, #11
	ret
endfunction near

function step
	bti	c
	enter
	bl	distant
	leave
	ret
endfunction step

	.section .far, "ax"
function distant
	bti	c
	add	x0, x0, x1
	eor	x0, x0, x2
	b	near
endfunction distant
