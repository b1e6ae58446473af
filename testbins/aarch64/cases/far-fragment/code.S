/* Beyond the reach of `b`, the rare path leads through a fragment that looks like a function and mentions neither of
   the linker's registers. Both hold values all the while. */
//# sources: aarch64/support/driver
//# moves: step
#include "asm.h"

entry step
	add	x16, x0, #16
	add	x17, x1, #17
	cbz	w2, 1f
	b	step.cold
.Lback:
1:	eor	x0, x16, x17, lsl #4
	.rept 6
	add	x0, x0, #3
	.endr
	ret
endfunction step

	.section .text.unlikely, "ax"
	.p2align 2
	.type step.cold, @function
step.cold:
	.cfi_startproc
	mov	x3, #7
	cbz	x1, 2f
	add	x4, x3, x1
2:	b	.Lback
	.cfi_endproc
	.size step.cold, .-step.cold

	.bss
	.zero 200 << 20
