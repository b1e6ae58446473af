/* An interpreter that rewrites its own dispatch table, as when tracing is switched on. */
#include "check.h"

NOINLINE u64 interpret(const unsigned char *pc, u64 x, int trace) {
    static void *ops[] = {&&add, &&mul, &&stop, &&traced_add};
    if (trace) {
        void *held = ops[0];
        ops[0] = ops[3];
        ops[3] = held;
    }
    goto *ops[*pc++ & 3];
add: x += 41; goto *ops[*pc++ & 3];
mul: x *= 29; goto *ops[*pc++ & 3];
traced_add: x += 1000041; goto *ops[*pc++ & 3];
stop: return x;
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    static const unsigned char code[] = {0, 1, 0, 0, 1, 2};
    for (u64 i = 0; i < rounds; i++) sum = interpret(code, sum + i, rare && i % 3 == 0);
    return sum;
}

MAIN(run)
