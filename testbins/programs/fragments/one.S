/* The first local `work` in the symbol table. */
#include "fragment.h"
	.file "one.S"

	split work, work.cold, 1
	pointer work_one, work
