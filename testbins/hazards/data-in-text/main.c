/* Reads constants that assembly code keeps in the text section, and compares them with
   copies in ordinary data: the bytes must not be moved, re-encoded or overwritten. */
//# needs x86: `data-in-code` is its like on AArch64
#include "check.h"

unsigned inside(unsigned, int), between(unsigned, int);
static const unsigned words[] = {0x90909090, 0x00eb9090, 0xc3c03148, 0x000000e8, 0xc3909000};
static const unsigned keys[] = {0x06070e16, 0xfffffbe9, 0x0f0f0f0f, 0xcccccccc, 0x62d4d5d6};

static NOINLINE u64 run(u64 sum, int rare, int n) {
    for (int i = 0; i < n; i++) {
        unsigned a = inside(i, rare), b = between(i, rare);
        CHECK(a == (words[i & 3] ^ (rare ? words[4] : 0)));
        CHECK(b == (keys[i & 3] ^ (rare ? keys[4] : 0)));
        sum = sum * 31 + a + b;
    }
    return sum;
}

MAIN(run)
