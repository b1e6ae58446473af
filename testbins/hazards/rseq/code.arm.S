#include "asm.h"

entry critical_load
	address	x2, .Ldescriptor
	str	x2, [x0, #8]
.Lstart:
	ldr	x0, [x1]
	orr	x0, x0, #1
.Lcommitted:
	ret
	.inst 0xd428bc00
.Labort:
	mov	x0, #0
	ret
endfunction critical_load

	.section __rseq_cs,"aw"
	.p2align 5
.Ldescriptor:
	.long 0, 0
	.quad .Lstart, .Lcommitted - .Lstart, .Labort
