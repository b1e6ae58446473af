/* Calls two functions that jump into the same nameless fragments. */
//# flags: -s
#include "check.h"

u64 one(u64, int), two(u64, int);

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) {
        CHECK(one(i, rare) == (i % 4 == 0 ? i + 101 : (i + 100) << rare));
        sum = sum * 31 + two(i, rare);
    }
    return sum;
}

MAIN(run)
