#define WITHOUT_LANDING_PADS
#include "asm.h"

function slots
	and	x0, x0, #3
	adr	x2, 1f
	add	x2, x2, x0, lsl #3
	br	x2
1:	add	x0, x1, #1
	ret
	add	x0, x1, x1
	ret
	add	x0, x1, x1, lsl #1
	ret
	add	x0, x1, x1, lsl #2
	ret
endfunction slots

function unrolled
	adr	x2, 1f
	sub	x2, x2, x0, lsl #2
	mov	x0, x1
	br	x2
	.rept 6
	add	x0, x0, #1
	.endr
1:	ret
endfunction unrolled

function near_entry
	mov	x1, #0
1:	add	x1, x1, #1
	subs	w0, w0, #1
	b.eq	2f
	adr	x2, 2f
	sub	x2, x2, #2f - 1b
	br	x2
2:	mov	x0, x1
	ret
endfunction near_entry
