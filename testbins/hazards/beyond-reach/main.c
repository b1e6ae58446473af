/* With 3 GiB of zero-filled data, no 32-bit displacement spans the distance from the old code to the end of the image. */
//# flags: -mcmodel=medium
//# skip if mold: it puts large data before small data, and then cannot link
//# refused: reach
//# needs x86: `beyond-128-mib` is its like on AArch64
//# needs dynamic: the C library is built for the small model
#include "check.h"

static volatile unsigned char zeros[3ul << 30];

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum = sum * 31 + zeros[rare ? sizeof zeros - 1 - i % 9 : i % 9]++;
    return sum;
}

MAIN(run)
