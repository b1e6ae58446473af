/* The code that a signal handler returns to. As in glibc, its unwind entry starts one byte early. */
#include "asm.h"

	.p2align 4
	.cfi_startproc
	.cfi_signal_frame
	.cfi_undefined %rip
	nop
	.globl return_from_signal
return_from_signal:
	mov $15, %rax
	syscall
	.cfi_endproc
