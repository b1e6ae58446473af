/* Branches between an exclusive load and its store. A counter there could make the store fail forever. */
//# sources: aarch64/support/driver
//# moves: step
#include "asm.h"

function step
	bti	c
	adrp	x3, cell
	add	x3, x3, :lo12:cell
1:	ldaxr	x4, [x3]
	cmp	x4, x0
	b.eq	2f
	tbnz	x1, #5, 3f
	stlxr	w5, x0, [x3]
	cbnz	w5, 1b
	add	x0, x0, x4
	ret
2:	clrex
	ret
3:	cbz	w2, 4f
	stlxr	w5, x1, [x3]
	cbnz	w5, 1b
4:	eor	x0, x0, x4
	ret
endfunction step

	.data
	.p2align 3
cell:	.xword 0
