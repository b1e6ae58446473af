/* Data inside functions. The words would decode as a call, a jump and an `adr`. Only a mapping symbol tells of
   the data in `marked`, since the function reads it by way of another's address. */
//# sources: aarch64/support/driver
//# moves: step
//# stays: pooled marked inline_table
#include "asm.h"

function pooled
	ldr	x1, 1f
	eor	x0, x0, x1
	b	2f
	.p2align 3
1:	.word 0x94000010, 0x17fffff0
2:	ret
endfunction pooled

function marked
	add	x0, x0, #1
	b	1f
	.word 0x10000040, 0x14000001
1:	ret
endfunction marked

function inline_table
	and	x1, x1, #1
	adr	x2, 1f
	ldrb	w3, [x2, x1]
	add	x2, x2, w3, uxtb #2
	br	x2
1:	.byte (2f - 1b) / 4, (3f - 1b) / 4, 0, 0
2:	bti	j
	add	x0, x0, #5
3:	bti	j
	ret
endfunction inline_table

function step
	bti	c
	enter
	bl	inline_table
	bl	pooled
	bl	marked
	adrp	x1, distance
	ldr	x1, [x1, :lo12:distance]
	adrp	x2, distance
	add	x2, x2, :lo12:distance
	ldr	x1, [x2, x1]
	add	x0, x0, x1
	leave
	ret
endfunction step

	.data
	.p2align 3
distance:
	.xword marked + 8 - .
