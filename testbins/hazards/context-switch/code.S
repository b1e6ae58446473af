/* A fiber switch: it returns on another stack, to another caller. */
#include "asm.h"

function switch_stack
	.irp register, %rbx, %rbp, %r12, %r13, %r14, %r15
	save \register
	.endr
	mov %rsp, (%rdi)
	mov %rsi, %rsp
	.irp register, %r15, %r14, %r13, %r12, %rbp, %rbx
	restore \register
	.endr
	ret
endfunction switch_stack
