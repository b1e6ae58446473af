/* Counts atomically only once there are threads, by branching over the prefix, as glibc's allocator does. */
#include "asm.h"

function bump
	mov %rdi, %rax
1:	cmpl $0, threaded(%rip)
	je 2f
	lock
2:	addq $3, total(%rip)
	mov $1, %edx
	cmpl $0, threaded(%rip)
	je 3f
	lock
3:	xadd %rdx, (%rsi)
	dec %rax
	jnz 1b
	ret
endfunction bump

	.bss
	.p2align 3
	.globl total, threaded
total:	.zero 8
threaded: .zero 4
