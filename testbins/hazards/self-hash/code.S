/* A cryptographic module that is hashed at start-up, between the symbols that BoringSSL's FIPS build uses. */
//# refused: FIPS
#include "asm.h"

	.globl BORINGSSL_bcm_text_start, BORINGSSL_bcm_text_end
BORINGSSL_bcm_text_start:
function scramble
	imul $29, %rdi, %rax
	rol $7, %rax
	inc %rax
	ret
endfunction scramble

function scramble_twice
	call scramble
	mov %rax, %rdi
	jmp scramble
endfunction scramble_twice
BORINGSSL_bcm_text_end:

	.section .rodata
	.globl BORINGSSL_bcm_text_hash
BORINGSSL_bcm_text_hash:
	.fill 32, 1, 0
