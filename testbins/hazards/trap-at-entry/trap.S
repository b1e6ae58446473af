#include "asm.h"

function trap
	int3
	lea 1(%rdi,%rdi,2), %rax
	rol $3, %rax
	ret
endfunction trap
