#include "asm.h"

/* Usually returns at once. Its rare ways are a part with a frame, which needs x16 and x17 as the fast path has left
   them, and an indirect tail call. */
entry pick
	add	x16, x0, #5
	eor	x17, x0, #0xff
	tst	x0, #63
	b.eq	1f
	tst	x0, #62
	b.eq	2f
	add	x0, x0, #1
	ret
1:	enter
	mul	x0, x16, x17
	bl	note
	leave
	ret
2:	mov	x16, x1
	br	x16
endfunction pick

entry twice
	lsl	x0, x0, #1
	ret
endfunction twice
