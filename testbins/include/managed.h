/* The function whose call sites programs/collector looks up. */
#include "asm.h"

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
	ret
endfunction managed
.Lmanaged_end:

	.section .rodata
	.p2align 2
	.globl site_offsets
site_offsets:
	.long .Lfirst_site - .Lmanaged, .Lsecond_site - .Lmanaged
