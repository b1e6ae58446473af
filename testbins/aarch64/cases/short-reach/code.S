/* Each kind of conditional branch, with its rare side left far behind in the old code. The order that the profile
   asks for also puts more than 32 KiB between a `tbz` and its target. */
//# sources: aarch64/support/driver
//# moves: step
#include "asm.h"

function step
	bti	c
	cbnz	w2, 1f
2:	tbnz	w2, #0, 3f
4:	cmp	w2, #1
	b.eq	5f
6:	tst	x1, #63
	tbnz	x1, #40, 7f
	b.ne	8f
	b	9f
1:	add	x0, x0, #3
	b	2b
3:	eor	x0, x0, #0xff
	b	4b
5:	ror	x0, x0, #7
	b	6b
7:	udf	#0
8:	and	x3, x1, #62
	cmp	x3, #2
	cset	x3, eq
	tbz	x3, #0, 10f
	add	x0, x0, #11
	ret
10:
9:	.rept 9000
	eor	x0, x0, x0, lsr #3
	.endr
	ret
endfunction step
