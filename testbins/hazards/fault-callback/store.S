#include "asm.h"

#ifdef __aarch64__
entry store
	str	x1, [x0]
	ret
#else
function store
	mov %rsi, (%rdi)
	lea 1(%rsi), %rax
	ret
#endif
endfunction store
