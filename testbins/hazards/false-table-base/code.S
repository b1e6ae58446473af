/* The bytes of a constant look like an instruction that names the middle of a jump table. */
#include "asm.h"

function pick
	and $3, %edi
	lea .Ltable(%rip), %rcx
	movslq (%rcx,%rdi,4), %rax
	add %rcx, %rax
	jmp *%rax
.irp case, 0, 1, 2, 3
.Lcase\case:
	imul $0x1234567 + \case, %rsi, %rax
	rol $13, %rax
	ret
.endr
endfunction pick

function constant
	/* movabs $..., %rax */
	.byte 0x48, 0xb8, 0x48, 0x8d, 0x05
	.long .Ltable + 8 - . - 4
	.byte 0
	ret
endfunction constant

	.section .rodata
	.p2align 2
.Ltable:
	.long .Lcase0 - .Ltable, .Lcase1 - .Ltable, .Lcase2 - .Ltable, .Lcase3 - .Ltable
