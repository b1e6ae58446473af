/* The verifier must not count the table's last entries from a base that only a constant seems to name. */
//# moves: pick
//# needs x86: only there can a constant in an instruction seem to name a table
#include "check.h"

u64 pick(u64, u64);

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum = pick(i + rare, sum + i);
    return sum;
}

MAIN(run)
