/* Calls a case's `step`, both directly and through a pointer. */
#include "check.h"

u64 step(u64 sum, u64 round, int rare);
static u64 (*volatile pointer)(u64, u64, int) = step;

static u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds / 10; i++) sum = (i & 1 ? pointer(sum, i, rare) : step(sum, i, rare)) * 31 + i;
    return sum;
}

MAIN(run)
