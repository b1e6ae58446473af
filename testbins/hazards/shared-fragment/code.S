/* A stripped cold part with two parents. Its unwind entry starts in mid-frame, and it is only four bytes long. */
#include "asm.h"

.macro parent name, start
function \name
	save %rbx
	lea \start(%rdi), %rbx
	lea .Lback\name(%rip), %rdx
	test $3, %dil
	jz .Lshared
	test %esi, %esi
	jnz .Lrare
.Lback\name:
	mov %rbx, %rax
	restore %rbx
	ret
endfunction \name
.endm

	parent one, 100
	parent two, 200

.macro fragment
	.cfi_startproc
	.cfi_def_cfa_offset 16
	.cfi_offset %rbx, -16
.endm

	fragment
.Lshared:
	inc %ebx
	jmp *%rdx
	.cfi_endproc

	fragment
.Lrare:
	lea (%rbx,%rbx), %rax
	restore %rbx
	ret
	.cfi_endproc
