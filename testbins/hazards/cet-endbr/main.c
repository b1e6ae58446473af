/* With branch tracking, every target of an indirect call must begin with endbr64, and switches
   use notrack jumps. The program reads its targets' first bytes, so any processor shows a loss. */
//# flags: -fcf-protection=full
//# flags if bfd: -Wl,-z,ibtplt
//# moves: pick run
//# needs x86: `endbr64` is its own
#include "check.h"

static NOINLINE u64 pick(u64 x) {
    switch (x & 7) {
    case 0: return x + 41;
    case 1: return x * 29;
    case 2: return x ^ x >> 7;
    case 3: return -x;
    case 4: return x << 9 | x >> 55;
    case 5: return x / 3;
    default: return x + 3;
    }
}
static NOINLINE u64 mul(u64 x) { return x * 13 + 1; }
static NOINLINE u64 rare(u64 x) { return pick(~x) + 5; }
static u64 (*volatile ops[])(u64) = {pick, mul, rare};

static NOINLINE u64 run(u64 sum, int kinds, int n) {
    for (int i = 0; i < n; i++) {
        u64 (*op)(u64) = ops[i % kinds];
        const volatile unsigned char *b = (const unsigned char *)op;
        CHECK(b[0] == 0xf3 && b[1] == 0x0f && b[2] == 0x1e && b[3] == 0xfa);
        sum = op(sum + i / 2);
    }
    return sum;
}

int main(int argc, char **argv) {
    u64 sum = run(1, 2, 200000);
    if (FULL) sum = run(sum, 3, 1000);
    printf("%016lx\n", sum);
}
