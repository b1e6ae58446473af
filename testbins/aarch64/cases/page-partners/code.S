/* One `adrp` serves partners in other blocks, one of them only after a trip through memory. The address that they
   form has to equal the one in data. */
//# sources: aarch64/support/driver
//# moves: step callback
#include "asm.h"

	.p2align 12
	nop
function callback
	.hidden callback
	bti	c
	add	x0, x0, #3
	ret
endfunction callback

	.p2align 12
function step
	bti	c
	enter
	adrp	x3, callback
	adrp	x4, stored
	cbz	w2, 1f
	add	x0, x0, #1
1:	str	x3, [x4, :lo12:stored + 8]
	ldr	x5, [x4, :lo12:stored + 8]
	add	x5, x5, :lo12:callback
	ldr	x6, [x4, :lo12:stored]
	cmp	x5, x6
	b.ne	2f
	blr	x6
	leave
	ret
2:	udf	#0
endfunction step

	.data
	.p2align 4
stored:	.xword callback, 0
