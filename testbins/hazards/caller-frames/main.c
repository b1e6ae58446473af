/* Small hot functions that look at their caller's frame, which inlining them would change: arguments on the stack,
   the chain of frame pointers, the alignment of the stack, and distinct return addresses for distinct calls. */
//# flags: -fno-omit-frame-pointer -fno-optimize-sibling-calls
#include "check.h"

NOINLINE u64 eighth(u64 a, u64 b, u64 c, u64 d, u64 e, u64 f, u64 g, u64 h) { return a + b + c + d + e + f + g * 3 + h * 5; }
NOINLINE void *site(void) { __asm__ volatile(""); return __builtin_return_address(0); }
NOINLINE void *parent_frame(void) { __asm__ volatile(""); return *(void **)__builtin_frame_address(0); }

NOINLINE u64 misalignment(void) {
    __attribute__((aligned(16))) volatile char slot[16];
    u64 address = (u64)slot;
    __asm__ volatile("" : "+r"(address));
    return address % 16;
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) {
        void *first = site(), *second = site();
        CHECK(first != second && parent_frame() == __builtin_frame_address(0) && !misalignment());
        sum = eighth(i, rare, i, sum, i, sum, i + 1, sum + 2);
    }
    return sum;
}

MAIN(run)
