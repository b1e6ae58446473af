/* Branch targets inside a function's first five bytes: its own loop head, a jump from a rarely
   run function, a jump from code with no unwind entry, and a pointer kept in data. */
#include "asm.h"

function series
	xor %eax, %eax
.Lhead:
	add %rdi, %rax
	dec %rdi
	jnz .Lhead
	ret
endfunction series

function rare_series
	mov $1000, %eax
	jmp .Lhead
endfunction rare_series

function scale
	xor %eax, %eax
.Lscale:
	lea (%rax,%rdi,4), %rax
	add $7, %rax
	ret
endfunction scale

	.p2align 4
	.globl rare_scale
	.type rare_scale, @function
rare_scale:
	mov $2000, %eax
	jmp .Lscale
	.size rare_scale, .-rare_scale
function offset
	xor %esi, %esi
.Loffset:
	lea 9(%rdi,%rsi), %rax
	ret
endfunction offset

	.data
	.p2align 3
	.globl offset_by
	.type offset_by, @object
	.size offset_by, 8
offset_by:
	.quad .Loffset
