/* One of three static functions named `work`; its rare branch becomes `work.cold`
   and jumps back into the middle of the parent. */
#include "check.h"

__attribute__((cold)) u64 note(u64);

static NOINLINE u64 work(u64 x, int rare) {
    u64 y = x * 11;
    if (rare) y += note(x) ^ 101;
    return y ^ x >> 3;
}

u64 first(u64 x, int rare) { return work(x, rare) + 1; }
