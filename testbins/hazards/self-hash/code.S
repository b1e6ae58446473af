/* A cryptographic module that is hashed at start-up, between the symbols that BoringSSL's FIPS build uses. */
//# refused: FIPS
#include "asm.h"

	.globl BORINGSSL_bcm_text_start, BORINGSSL_bcm_text_end
BORINGSSL_bcm_text_start:
#ifdef __aarch64__
entry scramble_twice
	eor	x0, x0, x0, ror #7
	add	x0, x0, x0, lsl #5
	ret
#else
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
#endif
endfunction scramble_twice
BORINGSSL_bcm_text_end:

	.section .rodata
	.globl BORINGSSL_bcm_text_hash
BORINGSSL_bcm_text_hash:
	.fill 32, 1, 0
