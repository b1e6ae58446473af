#include "asm.h"

	.p2align 4
	.type abort, @function
abort:
	.cfi_startproc
	lsl	x0, x0, #1
	add	x0, x0, #1
	ret
endfunction abort

entry after_abort
	enter
	cbz	w1, 1f
	bl	abort
1:	add	x0, x0, #3
	leave
	ret
endfunction after_abort

entry ends_in_call
	mov	x2, x30
	add	x0, x0, #10
	bl	abort
endfunction ends_in_call

function restoring, align=0
	mov	x30, x2
endfunction restoring

entry follower, align=0
	add	x0, x0, #100
	ret
endfunction follower

entry after_traps
	add	x0, x0, #1
	brk	#0
	add	x0, x0, #2
	udf	#0
	add	x0, x0, #4
	ret
endfunction after_traps
