/* Prints the data that follows a jump table whose bound is too large. */
//# needs x86: tables are never changed in place on AArch64
#include "check.h"

u64 masked(unsigned, u64);
extern const volatile int after_table[5];

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum = masked(i % 3, sum) + after_table[rare ? i % 5 : 0];
    return sum;
}

MAIN(run)
