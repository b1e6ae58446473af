/* Without PIE, an address is a number like any other. Here one is called, printed, and stored in 32 bits. */
//# skip if pie: the address differs from run to run
//# needs x86: the word is not aligned
#include "check.h"

NOINLINE u64 hot(u64 x) { return x * 29 + x / 7; }
static u64 (*volatile op)(u64) = hot;
extern const volatile unsigned narrow;
__asm__(".pushsection .rodata; .byte 1; narrow: .long hot; .popsection");

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum = op(sum + i);
    if (rare) CHECK(narrow == (u64)op && op == hot);
    return sum + narrow;
}

MAIN(run)
