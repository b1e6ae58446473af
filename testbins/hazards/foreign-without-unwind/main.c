/* Code of another compiler beside ordinary C. It has a sized symbol and no unwind entry, and its runtime knows a return
   address in it by a table that nothing could recognise. */
//# stays: managed
#include "check.h"

u64 managed(u64);
extern const unsigned char site_modulo_16;

NOINLINE u64 collect(u64 x) {
    CHECK(((u64)__builtin_return_address(0) & 15) == site_modulo_16);
    return x * 31 + 1;
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum = managed(sum + rare) + i;
    return sum;
}

MAIN(run)
