/* One of three static functions named `work` with a `work.cold` part,
   in one of two source files named part.c. */
#include "check.h"

__attribute__((cold)) u64 note(u64);

static NOINLINE u64 work(u64 x, int rare) {
    u64 y = x * 13;
    if (rare) y -= note(x + 2) * 5;
    return y + (x >> 5);
}

u64 left(u64 x, int rare) { return work(x, rare) + 2; }
