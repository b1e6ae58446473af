/* The verifier follows these jumps to `mcount`, where the optimizer gives up. */
#include "check.h"

NOINLINE void second_hop(void) { extern void mcount(void); mcount(); }
NOINLINE void first_hop(void) { second_hop(); }

NOINLINE u64 counted(u64 value) {
    first_hop();
    return value * 31 + 1;
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum = counted(sum) + i;
    return sum;
}

MAIN(run)
