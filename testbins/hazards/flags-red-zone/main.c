/* Checks assembly that keeps carry, overflow and parity flags and red-zone slots live
   across branches, where inserted code could destroy them. */
//# moves: compare with_call
//# needs x86: `live-state` is its like on AArch64
#include "check.h"

u64 compare(u64, u64), with_call(u64, u64, u64), across_table(u64, u64, u64);

static u64 plain(u64 a, u64 b) {
    long ignored;
    u64 flags = __builtin_sub_overflow((long)a, (long)b, &ignored) + (a < b);
    return ((a == b ? 21 : (long)a < (long)b ? 30 + flags : 10 + flags) + a) ^ b;
}

static NOINLINE u64 run(u64 sum, int rare, u64 n) {
    for (u64 i = 0; i < n; i++) {
        u64 a = sum, b = rare && i & 1 ? a : i * 0x9e3779b97f4a7c15, k = i % (2 + rare);
        CHECK(compare(a, b) == plain(a, b));
        CHECK(with_call(a, b, rare) == (rare ? plain(a, b) : a + b + (a & 1)));
        CHECK(across_table(a, b, k) == a + k + (a < b));
        sum = sum * 31 + compare(a, b) + i;
    }
    return sum;
}

MAIN(run)
