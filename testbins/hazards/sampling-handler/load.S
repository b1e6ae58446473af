#include "asm.h"

#ifdef __aarch64__
entry load
	ldr	x0, [x0]
	add	x0, x0, #7
	eor	x0, x0, x0, lsr #3
	add	x0, x0, x0, lsl #2
	eor	x0, x0, x0, lsr #5
#else
function load
	mov (%rdi), %rax
	add $7, %rax
	rol $3, %rax
#endif
	ret
endfunction load
