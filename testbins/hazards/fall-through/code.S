/* Functions that end without a jump and run on into the next one: directly, through
   alignment padding (which is therefore not free space), and after a conditional branch. */
#include "asm.h"

function rare_top
	xor $0x55, %rdi
	add $1000, %rdi
endfunction rare_top

function top, align=0
	lea 1(%rdi,%rdi,2), %rdi
endfunction top

function middle
	add $7, %rdi
	mov %rdi, %rax
	test %esi, %esi
	jz .Lbottom
endfunction middle

function rare_side, align=0
	neg %rdi
	add $3, %rdi
endfunction rare_side

function bottom, align=0
.Lbottom:
	lea (%rdi,%rdi,4), %rax
	inc %rax
	ret
endfunction bottom
