/* The system call stays in old code, and no register is free for a veneer on the way there. Other code, which never runs,
   and `ZEROS` mebibytes of data decide how far the new code is. */
//# sources: aarch64/support/driver
#include "asm.h"

entry step
	add	x16, x0, #16
	add	x17, x1, #17
	tbnz	w1, #3, 1f
	mov	x8, #124
	svc	#0
1:	eor	x0, x16, x17, lsl #4
	ret
endfunction step

	.zero 16 << 20

	.bss
	.zero ZEROS << 20
