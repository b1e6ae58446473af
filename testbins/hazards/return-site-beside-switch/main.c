//# stays: dispatch
//# needs x86+nopie: only there does a switch have a table of addresses
#include "check.h"

u64 dispatch(u64, u64);
static u64 stir(u64 x) { return x * 31 + 7; }
u64 (*next)(u64) = stir;

NOINLINE void expect(void *site) { CHECK(site == __builtin_return_address(0)); }

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum = dispatch(i, sum);
    return sum;
}

MAIN(run)
