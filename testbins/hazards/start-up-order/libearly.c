/* A constructor that calls into the executable before the executable's entry point has run. */
#include "check.h"

void note(u64);
u64 library_value(u64 x) { return x * 29 + x / 7; }
__attribute__((constructor)) static void before(void) { note(library_value(2)); }
__attribute__((destructor)) static void after(void) { note(library_value(9)); }
