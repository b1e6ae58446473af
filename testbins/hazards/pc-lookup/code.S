/* Call sites listed in a table of the program's own, as garbage-collected runtimes keep:
   each entry is a return address, given as an offset from the function's start. */
#include "asm.h"

function managed
.Lstart:
	save %rbx
	xor %ebx, %ebx
	test %edi, %edi
	jz .Lusual
	call site_number
.Lrare_site:
	mov %eax, %ebx
.Lusual:
	call site_number
.Lusual_site:
	add %ebx, %eax
	restore %rbx
	ret
endfunction managed

	.section .rodata
	.p2align 2
	.globl sites
	.type sites, @object
	.size sites, 8
sites:
	.long .Lusual_site - .Lstart, .Lrare_site - .Lstart
