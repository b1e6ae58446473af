#define WITHOUT_LANDING_PADS
#include "asm.h"

function rare_top
	mov	x2, #0x55
	eor	x0, x0, x2
	add	x0, x0, #1000
endfunction rare_top

function top, align=0
	add	x0, x0, x0, lsl #1
	add	x0, x0, #1
endfunction top

function middle
	add	x0, x0, #7
	cbz	w1, .Lbottom
endfunction middle

function rare_side, align=0
	neg	x0, x0
	add	x0, x0, #3
endfunction rare_side

function bottom, align=0
.Lbottom:
	add	x0, x0, x0, lsl #2
	add	x0, x0, #1
	ret
endfunction bottom
