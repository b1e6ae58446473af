/* A restartable sequence: the kernel moves a thread that is interrupted between two addresses to the abort label.
   rdi is the thread's struct rseq, and rsi a pointer to load from. Returns 0 if it was aborted. */
#include "asm.h"

function critical_load
	lea .Ldescriptor(%rip), %rax
	mov %rax, 8(%rdi)
.Lstart:
	mov (%rsi), %rax
	or $1, %rax
.Lcommitted:
	ret
	.long 0x53053053
.Labort:
	xor %eax, %eax
	ret
endfunction critical_load

	.section __rseq_cs,"aw"
	.p2align 5
.Ldescriptor:
	.long 0, 0
	.quad .Lstart, .Lcommitted - .Lstart, .Labort
