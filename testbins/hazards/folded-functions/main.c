/* The linker folds identical functions, so one address has several names. */
//# flags: -ffunction-sections -Wl,--gc-sections,--icf=all
//# skip if bfd: GNU ld does not fold
#include "check.h"

#define TWIN(name) NOINLINE u64 name(u64 x) { return x & 1 ? x * 29 + 7 : x / 3 + 1; }
TWIN(first) TWIN(second) TWIN(rare_third)
u64 alias(u64) __attribute__((alias("second")));
static u64 (*volatile ops[])(u64) = {alias, second, rare_third};

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) {
        CHECK(ops[0] == ops[1]);
        sum = ops[i % (2 + rare)](first(sum + i)) + (ops[1] == ops[2]);
    }
    return sum;
}

MAIN(run)
