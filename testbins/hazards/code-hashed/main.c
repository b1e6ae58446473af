/* Hands a function's address to code that reads the bytes there, on the rare path only. */
//# stays: hashed compared copied
//# moves: run
#include "check.h"

NOINLINE u64 hashed(u64 value) { __asm__ volatile(""); return value * 29 + value / 7; }
NOINLINE u64 compared(u64 value) { __asm__ volatile(""); return value * 31 + value / 9; }
NOINLINE u64 copied(u64 value) { __asm__ volatile(""); return value * 37 + value / 11; }
static volatile int length = 8;

NOINLINE u64 hash(const unsigned char *bytes, int count) {
    u64 sum = 0;
    while (count--) sum = sum * 31 + *bytes++;
    return sum;
}

NOINLINE void save(const void *bytes, FILE *file) { fwrite(bytes, 1, length, file), fflush(file); }

NOINLINE u64 look(void) {
    u64 copy = 0;
    save((void *)compared, fmemopen(&copy, 8, "r+"));
    memcpy(&copy, (void *)copied, length / 2);
    return hash((void *)hashed, length) + copy;
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum = copied(compared(hashed(sum)));
    return rare ? sum + look() : sum;
}

MAIN(run)
