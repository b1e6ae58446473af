/* V8 embeds its built-ins as one blob of code, and finds them by their offsets within it. */
//# sources: programs/collector
//# flags: -Dmanaged=Builtins_InterpreterEntryTrampoline
//# stays: Builtins_InterpreterEntryTrampoline
	.text
	.p2align 6
	.globl v8_Default_embedded_blob_code_
v8_Default_embedded_blob_code_:
#include "managed.h"

	.globl v8_Default_embedded_blob_code_size_
v8_Default_embedded_blob_code_size_:
	.long .Lmanaged_end - .Lmanaged
