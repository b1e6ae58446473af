/* Functions whose return addresses are listed in data, each in another way. No symbol says so. */
#include "asm.h"

.macro managed name
#ifdef __aarch64__
entry \name
	enter
	.irp site, 1, 2, 3, 4, 5, 6
	bl	collect
.L\name\site:
	.endr
	leave
#else
function \name
	save %rbx
	.irp site, 1, 2, 3, 4, 5, 6
	call collect
.L\name\site:
	.endr
	restore %rbx
#endif
	ret
endfunction \name
.endm

managed absolute
managed relative
managed based
managed counted

	.data
	.p2align 3
	.globl absolute_sites, counted_sites, relative_sites, based_sites
absolute_sites:
	.irp site, 1, 2, 3, 4, 5, 6
	.quad .Labsolute\site, 16
	.endr
counted_sites:
	.quad counted
	.irp site, 1, 2, 3, 4, 5, 6
	.long .Lcounted\site - counted, 0
	.endr

	.section .rodata
	.p2align 2
relative_sites:
	.irp site, 1, 2, 3, 4, 5, 6
	.long .Lrelative\site - ., 16
	.endr
	.fill 128
based_sites:
.Lbased_sites:
	.irp site, 1, 2, 3, 4, 5, 6
	.long .Lbased\site - .Lbased_sites, 16
	.endr
