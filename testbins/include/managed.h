/* The function whose call sites programs/collector looks up. */
#include "asm.h"

#ifdef __aarch64__
function managed
.Lmanaged:
	bti	c
	enter
	mov	x29, x0
	bl	collect
.Lfirst_site:
	mov	x0, x29
	bl	collect
.Lsecond_site:
	leave
#else
function managed
.Lmanaged:
	save %rbx
	mov %edi, %ebx
	call collect
.Lfirst_site:
	mov %ebx, %edi
	call collect
.Lsecond_site:
	restore %rbx
#endif
	ret
endfunction managed
.Lmanaged_end:

	.section .rodata
	.p2align 2
	.globl site_offsets
site_offsets:
	.long .Lfirst_site - .Lmanaged, .Lsecond_site - .Lmanaged
