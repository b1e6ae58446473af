/* Threaded code as in PHP. The interpreter hands out its table of labels, and one label apart from it that follows a call.
   Other code finds opcodes by their labels, and the handlers of most opcodes are functions. */
//# moves if gcc: interpret
#include "check.h"

enum { ADD, MUL, NEGATE, OPCODES };
static const void *const *labels, *halt_label;
static void (*volatile on_start)(void);
static u64 x, starts;

static void count_start(void) { starts++; }
NOINLINE void add(void) { x += 0x12345 + (x >> 40); }
NOINLINE void multiply(void) { x = x * 0x10001235 + 1; }
NOINLINE void negate(void) { x = 0x1234567 - x; }

NOINLINE u64 interpret(const void *const *pc) {
    static const void *const table[] = {&&add, &&multiply, &&negate};
    if (!pc) {
        labels = table;
        halt_label = &&halt;
        on_start();
        goto halt;
    }
    goto **pc++;
add: add(); goto **pc++;
multiply: multiply(); goto **pc++;
negate: negate(); goto **pc++;
halt: return x + starts;
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    on_start = count_start;
    interpret(0);
    const void *code[] = {labels[ADD], labels[rare ? NEGATE : ADD], labels[MUL], halt_label};
    for (u64 i = 0; i < rounds; i++) {
        interpret(i % 100 ? code : 0);
        CHECK(code[2] == labels[MUL] && code[3] == halt_label);
        sum = sum * 31 + x;
    }
    return sum + starts;
}

MAIN(run)
