/* One of three static functions named `work` with a `work.cold` part,
   in the other of two source files named part.c. */
#include "check.h"

__attribute__((cold)) u64 note(u64);

static NOINLINE u64 work(u64 x, int rare) {
    u64 y = x * 17;
    if (rare) y ^= note(~x) + 303;
    return y - (x >> 9);
}

u64 right(u64 x, int rare) { return work(x, rare) + 3; }
