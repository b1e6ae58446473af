/* Direct-threaded code, as in Ruby and PostgreSQL: the interpreter hands out its table of labels, programs store the
   labels themselves, and other code maps them back to opcodes. The labels are data, yet the loop must run in new code. */
//# moves: interpret
#include "check.h"

enum { ADD, MUL, FOLD, NEGATE, STOP, OPCODES };
static const void *const *labels;

NOINLINE u64 interpret(const void *const *pc, u64 x) {
    static const void *const table[] = {&&add, &&mul, &&fold, &&negate, &&stop};
    if (!pc) {
        labels = table;
        return 0;
    }
    goto **pc++;
add: x += 0x12345 + (x >> 40); goto **pc++;
mul: x = x * 0x10001235 + 1; goto **pc++;
fold: x ^= x >> 7; goto **pc++;
negate: x = 0x1234567 - x; goto **pc++;
stop: return x + (x >> 3) + (pc[-1] == &&stop);
}

NOINLINE int opcode_of(const void *label) {
    for (int opcode = 0; opcode < OPCODES; opcode++)
        if (labels[opcode] == label) return opcode;
    return -1;
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    int opcodes[] = {ADD, MUL, rare ? NEGATE : ADD, FOLD, STOP};
    const void *code[5];
    interpret(0, 0);
    for (int i = 0; i < 5; i++) code[i] = labels[opcodes[i]];
    for (u64 i = 0; i < rounds; i++) {
        CHECK(opcode_of(code[i % 5]) == opcodes[i % 5]);
        sum = interpret(code, sum);
    }
    return sum;
}

MAIN(run)
