/* Checks the values of jump table entries. No compiler reads them, so only a run shows that they must not change. */
//# check-by-running: yes
//# needs x86: tables are never changed in place on AArch64
#include "check.h"

u64 keeps_entry(unsigned), owner(unsigned, u64), borrower(unsigned, u64);
extern const long kept_results[4];

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) {
        CHECK(owner(i, i) == i * (2 + i % 2));
        if (rare) CHECK(borrower(i, i) == (i + 1) * (2 + i % 2));
        CHECK(keeps_entry(i % (3 + rare)) == kept_results[i % (3 + rare)]);
        sum = sum * 31 + owner(i, sum);
    }
    return sum;
}

MAIN(run)
