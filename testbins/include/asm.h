/* Macros for x86-64 test programs in assembly. */

	.section .note.GNU-stack,"",@progbits
	.text

/* Starts a global function with an unwind entry, aligned to 2 to the power of `align`. */
.macro function name, align=4
	.p2align \align
	.globl \name
	.type \name, @function
\name:
	.cfi_startproc
.endm

.macro endfunction name
	.cfi_endproc
	.size \name, .-\name
.endm

/* Push and pop a callee-saved register, with their unwind rules. */
.macro save register
	push \register
	.cfi_adjust_cfa_offset 8
	.cfi_rel_offset \register, 0
.endm

.macro restore register
	pop \register
	.cfi_adjust_cfa_offset -8
	.cfi_restore \register
.endm
