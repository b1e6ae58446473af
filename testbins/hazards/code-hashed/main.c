/* Hands a function's address to code that reads the bytes there, on the rare path only. */
//# stays: hashed compared
//# moves: run
#include "check.h"

NOINLINE u64 hashed(u64 value) { __asm__ volatile(""); return value * 29 + value / 7; }
NOINLINE u64 compared(u64 value) { __asm__ volatile(""); return value * 31 + value / 9; }
static volatile int length = 8;

NOINLINE u64 hash(const unsigned char *bytes, int count) {
    u64 sum = 0;
    while (count--) sum = sum * 31 + *bytes++;
    return sum;
}

NOINLINE u64 look(void) {
    u64 copy = 0;
    fwrite((void *)compared, 1, length, fmemopen(&copy, 8, "r+"));
    return hash((void *)hashed, length) + (fflush(0), copy);
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum = compared(hashed(sum));
    return rare ? sum + look() : sum;
}

MAIN(run)
