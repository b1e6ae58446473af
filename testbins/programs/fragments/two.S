/* The second local `work` in the symbol table. With -DEARLY it is the first by address. */
#include "fragment.h"
	.file "two.S"

#ifdef EARLY
	split work, work.cold, 2, .text.startup
#else
	split work, work.cold, 2
#endif
	pointer work_two, work
