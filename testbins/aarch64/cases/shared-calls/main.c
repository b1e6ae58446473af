/* Inlined callees with several ways out, and a promoted call. Each call keeps one return address. */
#include "check.h"

u64 pick(u64, u64 (*)(u64)), twice(u64);
static void *volatile callers[2];
static volatile u64 notes;

NOINLINE u64 note(u64 x) { return x + ++notes; }

NOINLINE u64 tracked(u64 x) {
    void *caller = __builtin_return_address(0);
    CHECK(!callers[x & 1] || callers[x & 1] == caller);
    callers[x & 1] = caller;
    return x * 3;
}

u64 (*volatile chosen)(u64) = twice;

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    if (rare) chosen = tracked;
    for (u64 i = 0; i < rounds; i++) {
        sum = sum * 31 + pick(i & 7 ? i | 2 : (i & 8) >> 3, tracked);
        sum += chosen(2 * sum);
    }
    return sum;
}

MAIN(run)
