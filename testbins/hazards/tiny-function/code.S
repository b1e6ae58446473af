/* Functions of one to four bytes with no padding between them: a five-byte jump written
   at the start of one would overwrite the next. The last has no unwind entry. */
#include "asm.h"

function nothing
	ret
endfunction nothing

function rare_same, align=0
	mov %edi, %eax
	ret
endfunction rare_same

function next, align=0
	lea 1(%rdi), %eax
	ret
endfunction next

function hop, align=0
	jmp .Ltriple
endfunction hop

function triple, align=0
.Ltriple:
	lea (%rdi,%rdi,2), %eax
	ret
endfunction triple

	.globl rare_previous
	.type rare_previous, @function
rare_previous:
	lea -1(%rdi), %eax
	ret
	.size rare_previous, .-rare_previous
