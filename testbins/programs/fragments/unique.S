/* A global `work` that comes after both locals, a fragment with each suffix, and two misleading names. */
#include "fragment.h"
	.file "unique.S"

function work
	lea 3(%rdi,%rdi,4), %rax
	ret
endfunction work

	.globl cold, numbered, warm, part, pads, real_parent
	split cold, cold.cold, 3
	split numbered, numbered.cold.0, 4
	split warm, warm.warm, 5
	split part, part.__part.1, 6
	split pads, pads.eh, 7
	split real_parent, caller.cold, 8

/* LLVM gives this kind of name to code that it outlines and calls. */
	.text
function caller
	save %rbx
	call caller.cold.1
	restore %rbx
	ret
endfunction caller

	.type caller.cold.1, @function
caller.cold.1:
	.cfi_startproc
	lea 9(%rdi,%rdi,8), %rax
	ret
endfunction caller.cold.1
