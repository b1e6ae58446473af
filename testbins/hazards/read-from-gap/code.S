/* Code with neither an unwind entry nor a symbol reads the first bytes of a hot function. */
#include "asm.h"

function hot
.Lhot:
	lea 1(%rdi,%rdi,2), %rax
	rol $3, %rax
	ret
endfunction hot

function first_bytes
	jmp .Lin_gap
endfunction first_bytes

.Lin_gap:
	mov .Lhot(%rip), %rax
	ret
