/* OCaml lists each return address, with the frame's size and live slots, in a table for each module. */
//# sources: programs/collector
//# flags: -Dmanaged=camlMain__work_81
//# stays: camlMain__work_81
#include "managed.h"

	.data
	.p2align 3
	.globl caml_frametable, camlMain__frametable
caml_frametable:
	.quad camlMain__frametable, 0
camlMain__frametable:
	.quad 2
	.quad .Lfirst_site
	.short 16, 0, 0, 0
	.quad .Lsecond_site
	.short 16, 0, 0, 0
