	.globl unknown
	.type unknown, @function
unknown:
	mov $0, %eax
	ret
	.size unknown, . - unknown
	.section .note.GNU-stack, "", @progbits
