/* Calls code that has dynamic relocations. */
//# flags: -Wl,-z,notext
//# skip if nopie: the linker fills the addresses in
//# needs dynamic: a static PIE cannot relocate its code
#include "check.h"

u64 counter, load_counter(void), call_absolute(u64, int);
NOINLINE u64 triple(u64 x) { return x * 3 + x / 5; }

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (counter = 0; counter < rounds; counter++) sum = call_absolute(sum, rare) + load_counter();
    return sum;
}

MAIN(run)
