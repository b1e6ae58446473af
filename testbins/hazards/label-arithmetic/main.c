/* Takes every computed target, most of which no instruction or table names. */
#include "check.h"

u64 slots(u64, u64), unrolled(u64, u64), near_entry(unsigned);

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) {
        u64 steps = i % (rare ? 7 : 3);
        CHECK(unrolled(steps, i) == i + steps && near_entry(1 + rare * steps) == 1 + rare * steps);
        sum = slots(rare ? i : i & 1, sum) + i;
    }
    return sum;
}

MAIN(run)
