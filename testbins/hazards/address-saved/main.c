/* Saves functions as distances from a variable, as a dumped heap does. What one run saves, another build of the same
   program must understand, so the distances are part of the output. */
//# moves: run
#include "check.h"

typedef u64 Test(u64);
static char basis;

NOINLINE u64 by_identity(u64 x) { return x * 7 + 1; }
NOINLINE u64 by_content(u64 x) { return x ^ x >> 11; }
NOINLINE long save(Test *test) { return (long)test - (long)&basis; }
NOINLINE Test *load(long distance) { return (Test *)((long)&basis + distance); }

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    volatile long image[] = {save(by_identity), save(by_content)};
    for (u64 i = 0; i < rounds; i++) sum = load(image[i % 2])(sum);
    if (rare) printf("%ld %ld\n", image[0], image[1]);
    return sum;
}

MAIN(run)
