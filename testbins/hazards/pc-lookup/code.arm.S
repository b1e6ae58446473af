#include "asm.h"

function managed
.Lstart:
	bti	c
	enter
	mov	x29, #0
	cbz	w0, .Lusual
	bl	site_number
.Lrare_site:
	mov	x29, x0
.Lusual:
	bl	site_number
.Lusual_site:
	add	w0, w0, w29
	leave
	ret
endfunction managed

	.section .rodata
	.p2align 2
	.globl sites
	.type sites, @object
	.size sites, 8
sites:
	.long .Lusual_site - .Lstart, .Lrare_site - .Lstart
