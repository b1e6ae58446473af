/* Static relocations show that a word of data and a constant are numbers, although they equal addresses of code. */
//# flags: -Wl,--emit-relocs,--section-start=.fixed=0x1000000
//# needs nopie: other files have a relocation for each address anyway
//# moves: by_number
#include "check.h"

u64 by_number(u64);
static volatile u64 words[] = {0x1000010, 1, (u64)by_number};

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum = by_number(sum + words[i % 2]) + 0x1000000;
    return sum;
}

MAIN(run)
