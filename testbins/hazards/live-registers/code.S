/* Private conventions in which every register, the flags and the direction flag pass through calls, indirect ones and
   returns included. Counters and stubs have nothing to spare here. */
#include "asm.h"

/* Returns its result in the carry and zero flags. */
function is_below
	cmp %rsi, %rdi
	ret
endfunction is_below

/* Takes the carry flag as an argument. */
function add_carry
	adc $0, %rax
	jmp 1f
1:	ret
endfunction add_carry

/* Neither reads nor writes the flags, but its caller keeps them. */
function leave_flags
	jrcxz 1f
	lea 1(%rax), %rax
1:	ret
endfunction leave_flags

function pass_flags
	xor %eax, %eax
	mov %edx, %ecx
	call is_below
	call leave_flags
	jnz 1f
	add $100, %rax
1:	call is_below
	call *.Ladd_carry(%rip)
	call is_below
	lea add_carry(%rip), %rdx
	jmp *%rdx
endfunction pass_flags

function touch_nothing
	nopl 0(%rax,%rax)
	ret
endfunction touch_nothing

function keep_everything
	.irp register, rax, rcx, rdx, rsi, r8, r9, r10, r11
	inc %rdi
	mov %rdi, %\register
	.endr
	movq %rdi, %xmm0
	movq %rdi, %xmm15
	std
	call touch_nothing
	call *.Ltouch_nothing(%rip)
	pushf
	.cfi_adjust_cfa_offset 8
	andq $0x400, (%rsp)
	add (%rsp), %rax
	add $8, %rsp
	.cfi_adjust_cfa_offset -8
	cld
	.irp register, rcx, rdx, rsi, r8, r9, r10, r11, rdi
	add %\register, %rax
	.endr
	paddq %xmm15, %xmm0
	movq %xmm0, %rcx
	add %rcx, %rax
	ret
endfunction keep_everything

/* Instructions that change only some flags, or none when their count is zero. */
function partial_flags
	xor %eax, %eax
	mov %edx, %ecx
	cmp %rsi, %rdi
	jz 1f
	inc %rdx
	jz 1f
	shl %cl, %rdx
1:	adc $0, %rax
	ret
endfunction partial_flags

	.data
	.p2align 3
.Ladd_carry:
	.quad add_carry
.Ltouch_nothing:
	.quad touch_nothing
