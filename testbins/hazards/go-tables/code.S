/* Go keeps tables keyed by program counter for all of its code, in a section of this name. */
//# sources: programs/collector
//# all-pinned: Go
#include "managed.h"

	.section .gopclntab,"a"
	.long 0xfffffff1
	.byte 0, 0, 1, 8
	.fill 8, 8, 0

	.section .go.buildinfo,"aw"
	.ascii "\377 Go buildinf:"
	.fill 18, 1, 0
