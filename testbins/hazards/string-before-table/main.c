//# moves: last_letter choose
//# needs x86: on AArch64 no table is changed
#include "check.h"

u64 last_letter(u64), choose(u64, u64);

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum = choose(rare ? i : 0, sum) + last_letter(i % 4);
    return sum;
}

MAIN(run)
