/* Each prologue may call __morestack, which runs the rest of the function from one byte past its return address. */
//# flags: -fsplit-stack
//# skip if clang,bfd,lld,mold: only GCC and gold support split stacks fully
//# needs x86: GCC splits no stacks on AArch64
#include "check.h"

NOINLINE u64 descend(u64 x, unsigned depth) {
    volatile u64 frame[500];
    frame[depth % 500] = x;
    return depth ? descend(x * 5 + 1, depth - 1) + frame[depth % 500] : x;
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum += descend(sum, i % 500 ? 2 : rare ? 5000 : 100);
    return sum;
}

MAIN(run)
