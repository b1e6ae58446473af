#define WITHOUT_LANDING_PADS
#include "asm.h"

function own_address
	mov	x2, x30
	.cfi_register x30, x2
	bl	1f
1:	add	x1, x30, #.Lconstant - 1b
	ldr	x1, [x1]
	add	x0, x0, x1
	ret	x2
endfunction own_address

function fetch_pc
	mov	x1, x30
	ret
endfunction fetch_pc

function through_helper
	enter
	bl	fetch_pc
1:	add	x1, x1, #.Lconstant - 1b
	ldr	x1, [x1]
	sub	x0, x1, x0
	leave
	ret
endfunction through_helper
	.p2align 3
	.space 4
.Lconstant:
	.quad 0x1122334455

function add_inline_word
	ldr	w2, [x30], #4
	add	x0, x0, x2
	ret
endfunction add_inline_word

function data_after_call
	enter
	bl	add_inline_word
	.long 0x90909090
	cbz	w1, 1f
	bl	add_inline_word
	.long 0x000001e9
1:	leave
	ret
endfunction data_after_call

function escape
	add	x0, x0, #5
	ret	x2
endfunction escape

function left_early
	mov	x2, x30
	.cfi_register x30, x2
	bl	escape
	udf	#0
endfunction left_early

function push_and_return
	mov	x2, x30
	adr	x30, 1f
	ret
1:	add	x0, x0, #77
	ret	x2
endfunction push_and_return
