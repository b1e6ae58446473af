#include "asm.h"

entry described
	mov	w9, #1000
1:	subs	w9, w9, #1
	b.ne	1b
	ret
endfunction described

	.section .init_array,"aw"
	.p2align 3
	.quad described
