/* Every form of switch that GCC and Clang write. Entry 3 of each table is taken only by rare runs. */
//# sources: aarch64/support/driver
//# moves if dynamic: gcc_byte gcc_half gcc_word clang_byte clang_half clang_word from_table reads_base joined
#include "asm.h"

.macro case label, work:vararg
\label:	bti	j
	\work
	ret
.endm

/* Two cases come before the dispatch and two after, `gap` instructions apart. */
.macro switch name, entry, divisor, gap, base
function \name
	adrp	x5, .L\name\()_table
	add	x5, x5, :lo12:.L\name\()_table
	b	.L\name\()_dispatch
	case	.L\name\()_0, add x0, x0, #17
	.rept \gap
	udf	#0
	.endr
	case	.L\name\()_1, ror x0, x0, #9
.L\name\()_dispatch:
	dispatch_\name
	case	.L\name\()_2, eor x0, x0, x0, lsr #7
	.rept \gap
	udf	#0
	.endr
	case	.L\name\()_3, mvn x0, x0
endfunction \name
	.section .rodata
	.p2align 2
.L\name\()_table:
	.irp	number, 0, 1, 2, 3
	.if \divisor == 1
	\entry	.L\name\()_\number - \base
	.else
	\entry	(.L\name\()_\number - \base) / \divisor
	.endif
	.endr
	.text
.endm

.macro dispatch_gcc_byte
	ldrb	w1, [x5, w1, uxtw]
	adr	x5, .Lgcc_byte_2
	add	x1, x5, w1, sxtb #2
	br	x1
.endm
	switch	gcc_byte, .byte, 4, 100, .Lgcc_byte_2

.macro dispatch_gcc_half
	ldrh	w2, [x5, w1, uxtw #1]
	adr	x1, .Lgcc_half_2
	add	x2, x1, w2, sxth #2
	br	x2
.endm
	switch	gcc_half, .2byte, 4, 5000, .Lgcc_half_2

.macro dispatch_gcc_word
	ldr	w2, [x5, w1, uxtw #2]
	adr	x1, .Lgcc_word_2
	add	x2, x1, w2, sxtw #2
	br	x2
.endm
	switch	gcc_word, .4byte, 4, 0, .Lgcc_word_2

/* Clang schedules other instructions among those of the dispatch. */
.macro dispatch_clang_byte
	adr	x9, .Lclang_byte_0
	ldrb	w10, [x5, x1]
	add	x9, x9, x10, lsl #2
	add	x0, x0, #1
	adrp	x4, counter
	ldr	x4, [x4, :lo12:counter]
	add	x0, x0, x4
	br	x9
.endm
	switch	clang_byte, .byte, 4, 100, .Lclang_byte_0

/* The guard understates the table's length, so entry 3 lies outside the mirror. */
.macro dispatch_clang_half
	cmp	w1, #2
	b.hi	.Lbeyond
	adr	x9, .Lclang_half_0
	ldrh	w10, [x5, x1, lsl #1]
	add	x9, x9, x10, lsl #2
	br	x9
.Lbeyond:
	b	. - 16
.endm
	switch	clang_half, .2byte, 4, 1100, .Lclang_half_0

.macro dispatch_clang_word
	adr	x9, .Lclang_word_dispatch
	ldrsw	x10, [x5, x1, lsl #2]
	add	x9, x9, x10
	br	x9
.endm
	switch	clang_word, .4byte, 1, 0, .Lclang_word_dispatch

.macro dispatch_from_table
	ldrsw	x10, [x5, x1, lsl #2]
	add	x10, x5, x10
	br	x10
.endm
	switch	from_table, .4byte, 1, 0, .Lfrom_table_table

/* A case reads the dispatch's registers, so they have to keep their values. */
function reads_base
	adrp	x5, 3f
	add	x5, x5, :lo12:3f
	ldrb	w1, [x5, w1, uxtw]
	adr	x2, 1f
	add	x3, x2, w1, sxtb #2
	br	x3
	case	1, add x0, x0, x1
2:	bti	j
	sub	x3, x3, x2
	add	x0, x0, x3
	ret
endfunction reads_base
	.section .rodata
3:	.byte 0, (2b - 1b) / 4, 0, (2b - 1b) / 4
	.text

/* Another path joins in the middle of the dispatch. */
function joined
	adrp	x5, 3f
	add	x5, x5, :lo12:3f
	mov	w4, #0
	cbz	w1, 4f
	ldrb	w4, [x5, w1, uxtw]
4:	adr	x2, 1f
	add	x3, x2, w4, sxtb #2
	br	x3
	case	1, add x0, x0, #9
	case	2, ror x0, x0, #3
endfunction joined
	.section .rodata
3:	.byte 0, (2b - 1b) / 4, 0, (2b - 1b) / 4
	.text

function step
	bti	c
	enter
	add	w2, w2, #3
	udiv	w3, w1, w2
	msub	w15, w3, w2, w1
	.irp	switch, gcc_byte, gcc_half, gcc_word, clang_byte, clang_half, clang_word, from_table, reads_base, joined
	mov	w1, w15
	bl	\switch
	.endr
	leave
	ret
endfunction step

	.data
	.p2align 3
counter:
	.xword 77
