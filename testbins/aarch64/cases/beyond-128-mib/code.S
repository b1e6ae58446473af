/* Zero-filled data puts the new code out of the reach of `b` and `bl`. The rare path in the old code needs both
   of the linker's registers, and `tiny` has no room for a long jump. */
//# sources: aarch64/support/driver
//# moves: step
#include "asm.h"

function tiny, 2
	add	x0, x0, #1
	ret
endfunction tiny

function step, 2
	bti	c
	enter
	bl	tiny
	add	x16, x0, #16
	add	x17, x1, #17
	cbnz	w2, 2f
1:	eor	x0, x16, x17, lsl #4
	.cfi_remember_state
	leave
	b	labs
	.cfi_restore_state
2:	mul	x0, x16, x17
	add	x16, x16, x0
	b	1b
endfunction step

	.bss
	.zero 200 << 20
