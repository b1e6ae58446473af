#include "huge.h"

int library_is_advised(void) { return is_advised(); }
