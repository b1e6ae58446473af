/* A whole program without unwind tables. The symbol table shows that a compiler of C has made it. */
//# flags: -fno-asynchronous-unwind-tables -fno-unwind-tables
//# moves: classify
//# moves if dynamic: run
#include "check.h"

static NOINLINE u64 classify(u64 x) {
    switch (x % 7) {
    case 0: return x / 7 + 3;
    case 1: return x * 3 + 1;
    case 2: return x ^ x >> 5;
    case 3: return x + 41;
    case 4: return ~x;
    case 5: return x << 3 | 5;
    default: return x >> 1;
    }
}

static __attribute__((cold, noinline)) u64 seldom(u64 x) { return x + fprintf(stdout, "%lu\n", x % 1000); }

u64 (*volatile chosen)(u64) = classify;

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) {
        sum = classify(sum + i) ^ chosen(i);
        if (rare && i % 300 == 0) sum = seldom(sum);
    }
    return sum;
}

MAIN(run)
