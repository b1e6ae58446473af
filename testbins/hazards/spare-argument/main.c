/* Checks that an argument in %r11 arrives by way of an indirect call. */
//# moves: give relay take
//# needs x86: no register is taken at calls on AArch64 but the link register
#include "check.h"

u64 give(u64, u64);

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) {
        CHECK(give(sum, i) == sum + i);
        sum = sum * 31 + rare;
    }
    return sum;
}

MAIN(run)
