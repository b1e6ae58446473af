#include <sys/mman.h>

#include "huge.h"

void *import = madvise;

int library_is_advised(void) { return is_advised(); }
