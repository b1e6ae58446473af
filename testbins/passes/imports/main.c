/* Calls and tail calls of a library's function, which another library may interpose. */
//# libs: -lusual
#include "check.h"

u64 imported(u64);
NOINLINE u64 forward(u64 x) { return imported(x ^ 5); }

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum = imported(sum) + forward(i + rare);
    return sum;
}

MAIN(run)
