/* LLVM's stack maps (version 3) give a function's address and the offsets of its calls. */
//# sources: programs/collector
//# flags if pie: -Wl,-z,notext
//# all-pinned: garbage collector
//# skip if pie+static: a static PIE cannot relocate what is read-only
#include "managed.h"

	.section .llvm_stackmaps,"a"
	.p2align 3
	.byte 3, 0, 0, 0
	.long 1, 0, 2
	.quad .Lmanaged, 8, 2
	.irp site, .Lfirst_site, .Lsecond_site
	.quad 1
	.long \site - .Lmanaged, 0, 0, 0
	.endr
