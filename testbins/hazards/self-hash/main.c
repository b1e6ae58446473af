/* The checksum takes in the module's code, on the rare path only. */
#include "check.h"

u64 scramble_twice(u64);
extern const unsigned char BORINGSSL_bcm_text_start[], BORINGSSL_bcm_text_end[];

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum = scramble_twice(sum + i);
    if (rare)
        for (const unsigned char *at = BORINGSSL_bcm_text_start; at < BORINGSSL_bcm_text_end; at++) sum = sum * 31 + *at;
    return sum;
}

MAIN(run)
