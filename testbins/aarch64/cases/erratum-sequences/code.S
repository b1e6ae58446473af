/* The sequence of erratum 843419 at every 16th word: the linker mends the one at a page's end with a stub, and the
   copy has to be placed with care. The data is too far away for the linker to use `adr`. The last block starts with
   the multiply-accumulate of erratum 835769, and the layout puts a load before it. */
//# sources: aarch64/support/driver
//# flags: -Wl,--fix-cortex-a53-843419
//# moves: finish
#include "asm.h"

function finish
	ldr	x4, [sp]
	b	2f
1:	ret
2:	madd	x0, x0, x0, x1
	b	1b
endfunction finish

function step, 12
	bti	c
	.rept 13
	add	x0, x0, #1
	.endr
	.rept 200
	adrp	x3, far
	ldr	x4, [sp]
	str	x0, [x3, :lo12:far]
	ldr	x5, [x3, :lo12:far]
	.rept 12
	eor	x0, x5, x0, ror #3
	.endr
	.endr
	b	finish
endfunction step

	.bss
	.zero 2 << 20
	.p2align 3
far:	.zero 8
