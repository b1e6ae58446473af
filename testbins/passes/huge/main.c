/* A program and a library with much code. Each says whether the kernel was advised to keep that in huge pages.
   Only the library imports madvise. */
//# libs: -llarge
#include "huge.h"

int library_is_advised(void);

int main(void) { printf("%d %d\n", is_advised(), library_is_advised()); }
