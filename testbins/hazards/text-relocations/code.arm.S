#define WITHOUT_LANDING_PADS
#include "asm.h"

function load_counter
	ldr	x0, 1f
	ldr	x0, [x0]
	ret
	.p2align 3
1:	.quad counter
endfunction load_counter

function call_absolute
	add	x0, x0, #3
	cbz	w1, 1f
	neg	x0, x0
1:	ldr	x16, 2f
	br	x16
	.p2align 3
2:	.quad triple
endfunction call_absolute
