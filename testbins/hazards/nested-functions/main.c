/* GCC's nested functions: a trampoline on an executable stack, a static chain in r10, and a goto out of the callee. */
//# flags: -Wl,-z,execstack
//# skip if clang: only GCC has nested functions
#include "check.h"

NOINLINE u64 apply(u64 (*op)(u64), u64 x) { return op(x) + 1; }

NOINLINE u64 outer(u64 x, int rare) {
    __label__ out;
    u64 inner(u64 y) {
        if (rare && y % 3 == 0) goto out;
        return x * 29 + y;
    }
    return apply(inner, x >> 3);
out:
    return x + 1000;
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds / 10; i++) sum = outer(sum + i, rare);
    return sum;
}

MAIN(run)
