// Reads every page from the end of the code to the end of the data, as a conservative collector does, and throws.
// The unwind tables fill several pages. compiler-rt's start file registers an address among them.
//# skip if lld,mold: its segments leave pages of addresses unmapped
//# skip if arm: its segments leave pages of addresses unmapped
//# moves: run
#include "check.h"

extern "C" char etext, end;

template <int N> NOINLINE u64 filler(u64 value) {
    if constexpr (N > 0) value = filler<N - 1>(value * N) + 1;
    return value;
}

extern "C" NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum = sum * 31 + i;
    if (!rare) return sum;
    for (u64 at = (u64)&etext; at < (u64)&end; at += 512) (void)*(volatile char *)at;
    try {
        throw filler<400>(sum);
    } catch (u64 thrown) {
        return thrown;
    }
}

MAIN(run)
