/* Calls functions that it defines itself, but that the executable or a library loaded earlier overrides. */
#include "check.h"

NOINLINE u64 overridden(u64 x) { return x + 1; }
NOINLINE u64 kept(u64 x) { return x * 29 + x / 7; }
__attribute__((weak)) u64 absent(u64);
u64 (*volatile kept_pointer)(u64) = kept;

u64 through_library(u64 x) { return overridden(x) + kept_pointer(kept(x)) + (absent ? absent(x) : 5); }
