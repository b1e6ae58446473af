#include "asm.h"

entry try_load
	mov	x1, #5
.Lload:
	ldr	x0, [x0]
	add	x0, x0, x1
	ret
.Lrecover:
	mov	x0, #-1
	ret
endfunction try_load

entry bracketed_kill
	mov	x8, #129
	.globl bracket_begin, bracket_end
bracket_begin:
	svc	#0
	nop
bracket_end:
	ret
endfunction bracketed_kill

	.section .rodata
	.p2align 2
	.globl fault_table
fault_table:
	.long .Lload - fault_table, .Lrecover - fault_table
