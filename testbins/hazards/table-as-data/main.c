/* The checksum takes in the values of jump table entries, so the tables must not change. */
#include "check.h"

u64 keeps_entry(unsigned), owner(unsigned, u64), borrower(unsigned, u64);

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) {
        CHECK(owner(i, i) == i * (2 + i % 2));
        if (rare) CHECK(borrower(i, i) == (i + 1) * (2 + i % 2));
        sum = sum * 31 + keeps_entry(i % (3 + rare));
    }
    return sum;
}

MAIN(run)
