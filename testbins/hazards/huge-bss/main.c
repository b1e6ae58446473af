/* Zero-filled data of nearly 2 GiB lies between the old code and anything appended, which is still within reach. */
//# moves: run
#include "check.h"

static volatile unsigned char zeros[1900ul << 20];

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum = sum * 31 + zeros[rare ? sizeof zeros - 1 - i % 9 : i % 9]++;
    return sum;
}

MAIN(run)
