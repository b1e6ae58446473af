/* The checksum takes in bytes of hot code, and the results of instructions that overlap. */
//# needs x86: instructions do not overlap on AArch64; see `literals`
#include "check.h"

u64 step(u64), rare_step(u64), code_bytes(void);
void increment(u64 *, int);
unsigned overlapping(unsigned);

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) {
        CHECK(overlapping(i) == (i & 1 ? 0xc0ffc0ff : i + 2));
        increment(&sum, rare);
        sum = rare ? rare_step(sum) + code_bytes() : step(sum);
    }
    return sum;
}

MAIN(run)
