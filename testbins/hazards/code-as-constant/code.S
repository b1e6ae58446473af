/* Loads whose operands are instructions: a function's first bytes, and the displacement of a call. */
#include "asm.h"

function step
.Lstep:
	imul $29, %rdi, %rax
	add $1, %rax
	ret
endfunction step

function rare_step
.Lcall:
	call .Lstep
	ret
endfunction rare_step

function code_bytes
	mov .Lstep(%rip), %rax
	movslq .Lcall+1(%rip), %rcx
	add %rcx, %rax
	ret
endfunction code_bytes

/* A branch over a prefix, into the middle of an instruction, as glibc does to skip `lock`. */
function increment
	test %esi, %esi
	jz 1f
	lock
1:	incq (%rdi)
	ret
endfunction increment

/* Two instruction streams in the same bytes: the immediate is `inc %eax; inc %eax`. */
function overlapping
	mov %edi, %eax
	test $1, %dil
	jz 1f + 1
1:	mov $0xc0ffc0ff, %eax
	ret
endfunction overlapping
