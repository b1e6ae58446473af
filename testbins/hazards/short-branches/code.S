/* Branches with no long form, whose rare targets a new layout moves far away; and other unusual encodings. */
#include "asm.h"

function count_down
	mov %rdi, %rcx
	xor %eax, %eax
	jrcxz 3f
	jecxz 4f
1:	add %rcx, %rax
	loop 1b
	mov %esi, %ecx
	inc %ecx
2:	cmp $3, %ecx
	loopne 5f
	rep ret
3:	mov $1000, %eax
	ret
4:	mov $2000, %eax
	ret
5:	add $7, %rax
	jmp 2b
endfunction count_down

/* Branch hints, a bounds prefix, and a return that pops its argument. */
function pop_argument
	mov 8(%rsp), %rax
	test $1, %al
	ds jz 1f
	add $11, %rax
	.byte 0xf2
	jmp 1f
1:	ret $8
endfunction pop_argument

function prefixed
	push %rdi
	.cfi_adjust_cfa_offset 8
	.byte 0xf2
	call pop_argument
	.cfi_adjust_cfa_offset -8
	/* Displacements that are followed by immediates of one, two and four bytes. */
	addb $3, .Lstate(%rip)
	addw $0x301, .Lstate+2(%rip)
	imul $0x12345, .Lstate(%rip), %ecx
	add %rcx, %rax
	ret
endfunction prefixed

/* xbegin branches when the transaction aborts. Most processors lack it, so the caller asks first. */
function transaction
	mov $1, %eax
	test %edi, %edi
	jz 1f
	xbegin 2f
	xabort $0
	ud2
2:	mov $1, %eax
1:	ret
endfunction transaction

	.data
.Lstate:
	.quad 0
