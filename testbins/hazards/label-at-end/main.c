/* The label of an impossible opcode lies at its function's end, which is the entry of the next function. */
//# flags: -Os
//# flags if gcc: -fno-toplevel-reorder
#include "check.h"

enum { NEVER, ADD, MIX, LOOP, HALT };

NOINLINE u64 evaluate(const unsigned char *code, u64 sum, u64 rounds) {
    static const void *const targets[] = {&&never, &&add, &&mix, &&loop, &&halt};
    const unsigned char *next = code;
    goto *targets[*next++];
add: sum += 5; goto *targets[*next++];
mix: sum = sum * 3 ^ sum >> 7; goto *targets[*next++];
loop: if (--rounds) next = code; goto *targets[*next++];
halt: return sum;
never: __builtin_unreachable();
}

NOINLINE u64 follower(u64 sum, int rare, u64 rounds) {
    static const unsigned char codes[][4] = {{ADD, MIX, LOOP, HALT}, {MIX, MIX, LOOP, HALT}};
    return evaluate(codes[rare], sum, rounds);
}

u64 (*volatile run)(u64, int, u64) = follower;

MAIN(run)
