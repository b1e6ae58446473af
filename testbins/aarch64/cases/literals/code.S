/* `adr` and each literal load reach 1 MiB, and the new code lies further away than that. The registers that a
   longer form might borrow hold values meanwhile. */
//# sources: aarch64/support/driver
//# moves: step
#include "asm.h"

function step
	bti	c
	mov	x16, x0
	mov	x17, x1
	cmp	x1, #100
	ldr	w3, word
	ldrsw	x4, word
	ldr	x5, pool
	ldr	s0, word
	ldr	d1, pool
	ldr	q2, pool
	ldr	xzr, pool
	prfm	pldl1keep, pool
	adr	x6, pool + 3
	ldrb	w6, [x6]
	fmov	w7, s0
	fmov	x8, d1
	mov	x9, v2.d[1]
	csel	x0, x16, x17, lo
	.irp	value, x3, x4, x5, x6, x7, x8, x9, x16, x17
	eor	x0, \value, x0, ror #5
	.endr
	ret
endfunction step

	.p2align 4
pool:	.xword 0x0123456789abcdef, 0x1122334455667788
word:	.word 0x87654321

	.bss
	.zero 4 << 20
