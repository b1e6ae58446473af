/* Checks assembly that returns flags, takes them as arguments, and keeps scratch registers across calls. */
//# moves: pass_flags keep_everything
//# needs x86: `live-state` is its like on AArch64
#include "check.h"

u64 pass_flags(u64, u64, int), keep_everything(u64), partial_flags(u64, u64, int);

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) {
        u64 a = i % 3, b = 1;
        CHECK(pass_flags(a, b, rare) == rare + (a == b) * 100 + (a < b) * 2);
        CHECK(keep_everything(i) == i * 11 + 60 + 0x400);
        CHECK(partial_flags(a, b, 0) == (a < b));
        sum = sum * 31 + a;
    }
    return sum;
}

MAIN(run)
