/* Overwrites a hot function's entry, as hooking libraries do. */
//# stays: hooked
#include "check.h"
#include "patch.h"

NOINLINE u64 hooked(u64 x) {
    __asm__ volatile("" : "+r"(x) : : "memory");
    return x * 29 + x / 7;
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) {
        if (i == 500) patch((void *)hooked, ADD_SEVEN);
        CHECK(hooked(i) == (rare || i >= 500 ? i + 7 : i * 29 + i / 7));
        sum = sum * 31 + i;
    }
    return sum;
}

MAIN(run)
