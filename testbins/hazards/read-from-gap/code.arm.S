#include "asm.h"

function hot
.Lhot:
	bti	c
	add	x0, x0, x0, lsl #1
	ror	x0, x0, #61
	ret
endfunction hot

entry first_bytes
	b	.Lin_gap
endfunction first_bytes

.Lin_gap:
	ldr	x0, .Lhot
	ret
