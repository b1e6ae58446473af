/* Macros for test programs in assembly. */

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

#ifdef __aarch64__

/* Starts a function that pointers, stubs and veneers may lead to. */
.macro entry name, align=4
	function \name, \align
	bti	c
.endm

/* Saves the frame record, and takes it back. */
.macro enter
	stp	x29, x30, [sp, #-16]!
	.cfi_def_cfa_offset 16
	.cfi_offset x29, -16
	.cfi_offset x30, -8
.endm

.macro leave
	ldp	x29, x30, [sp], #16
	.cfi_def_cfa_offset 0
	.cfi_restore x29
	.cfi_restore x30
.endm

.macro address register, label
	adrp	\register, \label
	add	\register, \register, :lo12:\label
.endm

/* A file that does not ask for branch protection turns it off for the whole program. */
#if defined(__ARM_FEATURE_BTI_DEFAULT) && !defined(WITHOUT_LANDING_PADS)
	.pushsection .note.gnu.property, "a"
	.p2align 3
	.word 4, 16, 5
	.asciz "GNU"
	.word 0xc0000000, 4, 3, 0
	.popsection
#endif

#else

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

#endif
