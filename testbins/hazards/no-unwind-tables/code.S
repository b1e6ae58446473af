/* Runs before main, so that something can be moved. */
#include "asm.h"

function described
	mov $1000, %ecx
1:	dec %ecx
	jnz 1b
	ret
endfunction described

	.section .init_array,"aw"
	.p2align 3
	.quad described
