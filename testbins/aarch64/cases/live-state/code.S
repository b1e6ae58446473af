/* The flags, the linker's registers and the link register all hold values across branches, an indirect jump, and
   calls with a private convention, such as TLS descriptors have. */
//# sources: aarch64/support/driver
//# moves: step keeper
#include "asm.h"

function keeper
	bti	c
	cinc	x0, x0, hi
	tbz	x1, #1, 1f
	eor	x0, x0, x16
1:	ret
endfunction keeper

function step
	bti	c
	enter
	add	x14, x0, #14
	add	x15, x0, #15
	add	x16, x0, #16
	add	x17, x1, #17
	and	x3, x1, #7
	cmp	x3, #3
	tbz	x1, #3, 1f
	cinv	x0, x0, eq
1:	adr	x4, keeper
	blr	x4
	bl	keeper
	adr	x4, 2f
	eor	x30, x0, x1
	br	x4
2:	bti	j
	cbz	x3, 3f
	adc	x0, x0, x3
3:	mrs	x5, nzcv
	.irp	value, x5, x14, x15, x16, x17, x30
	eor	x0, \value, x0, ror #5
	.endr
	leave
	ret
endfunction step
