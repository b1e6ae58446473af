/* Threaded code whose table holds distances from one label. The first two labels are a few bytes apart. */
//# flags: -Os
//# stays: interpret
#include "check.h"

enum { ADD_TWO, ADD_ONE, DOUBLE, LOOP, HALT };

NOINLINE u64 interpret(const char *program, int length, u64 sum, u64 rounds) {
    static const int offsets[] = {0, &&one - &&two, &&twice - &&two, &&loop - &&two, &&halt - &&two};
    void *code[16], **next = code;
    for (int index = 0; index < length; index++) code[index] = &&two + offsets[(int)program[index]];
    goto **next++;
two: sum++;
one: sum++; goto **next++;
twice: sum = sum * 2 % 1000003; goto **next++;
loop: if (--rounds) next = code; goto **next++;
halt: return sum;
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    static const char usual[] = {ADD_TWO, DOUBLE, LOOP, HALT}, other[] = {ADD_TWO, ADD_ONE, DOUBLE, LOOP, HALT};
    return interpret(rare ? other : usual, 4 + rare, sum, rounds);
}

MAIN(run)
