/* Takes each of those branches both ways. */
//# moves: count_down prefixed
//# needs x86: `short-reach` is its like on AArch64
#include "check.h"
#include <cpuid.h>

u64 count_down(u64, unsigned), prefixed(u64), transaction(int);

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    unsigned a, features = 0, c, d;
    __get_cpuid_count(7, 0, &a, &features, &c, &d);
    for (u64 i = 0; i < rounds; i++) {
        sum = sum * 31 + count_down(rare ? i % 4 : 1 + i % 4, rare * i % 6) + prefixed(i << !rare);
        sum += transaction(features & bit_RTM);
    }
    if (rare) CHECK(count_down(1ul << 32, 0) == 2000);
    return sum;
}

MAIN(run)
