/* A frame with a personality routine and no table. */
#include "asm.h"

#ifdef __aarch64__
entry guarded
	.cfi_personality 0x1b, recognise
	enter
	bl	work
	leave
#else
function guarded
	.cfi_personality 0x1b, recognise
	save %rbx
	call work
	restore %rbx
#endif
	ret
endfunction guarded
