/* Checks switches with one usual case, which finds the registers and flags as the lookup leaves them. */
//# moves: uses_registers uses_flags
//# needs x86: cases are not tested singly on AArch64
#include "check.h"

u64 uses_registers(u64), uses_flags(u64), keeps_flags(u64);

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) {
        u64 key = rare || i % 16 < 4 ? i % 4 : 1;
        CHECK(uses_registers(key) == 10 + key * 11);
        CHECK(uses_flags(key) == key && keeps_flags(key) == key);
        sum = sum * 31 + key;
    }
    return sum;
}

MAIN(run)
