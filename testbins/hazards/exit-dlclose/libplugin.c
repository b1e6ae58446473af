/* A library that is loaded and unloaded several times in one process,
   so whatever it keeps in its own memory starts afresh each time. */
#include "check.h"

static u64 calls;
u64 counted(u64 x, int rare) {
    if (rare) x = ~x * 3;
    return x * 29 + ++calls;
}
