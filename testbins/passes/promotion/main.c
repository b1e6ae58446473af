/* Indirect calls and tail calls with two usual targets, and a third that training never sees. */
#include "check.h"

typedef u64 Op(u64);
static volatile u64 sink;
NOINLINE u64 touch(u64 x) { return sink += x & 1; }
NOINLINE u64 first(u64 x) { return touch(x) + x * 29; }
NOINLINE u64 second(u64 x) { return x ^ x >> 7; }
NOINLINE u64 unseen(u64 x) { return touch(~x) - x; }
Op *ops[] = {first, second, unseen};

NOINLINE u64 forward(Op **op, u64 x) { return (*op)(x + touch(x)); }

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) {
        Op **op = &ops[rare ? i % 3 : i % 4 == 0];
        sum = (*op)(sum + i) + forward(op, i);
    }
    return sum;
}

MAIN(run)
