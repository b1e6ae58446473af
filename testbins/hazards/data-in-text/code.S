/* Constants kept among instructions: inside a function's own bounds (where they decode as
   valid code), and between functions under a plain label with no size. */
#include "asm.h"

function inside
	lea .Lwords(%rip), %rdx
	and $3, %edi
	mov (%rdx,%rdi,4), %eax
	test %esi, %esi
	jz .Ldone
	xor .Lwords+16(%rip), %eax
.Ldone:
	ret
.Lwords:
	.long 0x90909090, 0x00eb9090, 0xc3c03148, 0x000000e8, 0xc3909000
endfunction inside

function between
	lea keys(%rip), %rdx
	and $3, %edi
	mov (%rdx,%rdi,4), %eax
	test %esi, %esi
	jz .Lout
	xor keys+16(%rip), %eax
.Lout:
	ret
endfunction between

	.p2align 6
keys:
	.long 0x06070e16, 0xfffffbe9, 0x0f0f0f0f, 0xcccccccc, 0x62d4d5d6
