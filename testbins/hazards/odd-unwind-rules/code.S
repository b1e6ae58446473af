/* Unwind entries that cannot simply be carried over to other addresses. */
#include "asm.h"

/* Its personality routine is the program's own, and its table is in a private format: the offset of one call. */
function foreign
	.cfi_personality 0x1b, personality
	.cfi_lsda 0x1b, .Lprivate_table
.Lforeign:
	save %rbx
	test %esi, %esi
	jz 1f
	add $3, %rdi
1:	call *%rdx
.Lreturn:
	restore %rbx
	ret
endfunction foreign

/* As in a PLT, the frame's address depends on the program counter: rsp + 8 + (rip & 15 >= 4 ? 8 : 0). */
function by_counter, align=4
	.cfi_escape 0x0f, 11, 0x77, 8, 0x80, 0, 0x3f, 0x1a, 0x34, 0x2a, 0x33, 0x24, 0x22
	nopl (%rax)
	push %rbx
	call *%rdx
	pop %rbx
	.cfi_def_cfa %rsp, 8
	ret
endfunction by_counter

	.section .rodata
	.p2align 2
.Lprivate_table:
	.long .Lreturn - .Lforeign
