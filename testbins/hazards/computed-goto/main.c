/* Computed goto in a position-independent program: label addresses come from dynamic
   relocations in a table, and from instructions that store them in memory between calls. */
//# moves: by_table
#include "check.h"

static const unsigned char usual[] = {0, 1, 2, 1, 0, 2, 5}, rare[] = {3, 0, 4, 2, 3, 1, 5};

static NOINLINE u64 by_table(const unsigned char *pc, u64 x) {
    static const void *const ops[] = {&&add, &&mul, &&fold, &&neg, &&turn, &&stop};
    goto *ops[*pc++];
add: x += 41; goto *ops[*pc++];
mul: x *= 29; goto *ops[*pc++];
fold: x ^= x >> 7; goto *ops[*pc++];
neg: x = -x; goto *ops[*pc++];
turn: x = x << 9 | x >> 55; goto *ops[*pc++];
stop: return x;
}

/* The first call fills `code` with label addresses; later calls jump through it. */
static NOINLINE u64 threaded(void **code, const unsigned char *pc, u64 x) {
    if (!*code)
        for (int i = 0; i < 7; i++)
            code[i] = pc[i] == 0 ? &&add : pc[i] == 1 ? &&mul : pc[i] == 2 ? &&fold
                    : pc[i] == 3 ? &&neg : pc[i] == 4 ? &&turn : &&stop;
    goto **code++;
add: x += 41; goto **code++;
mul: x *= 29; goto **code++;
fold: x ^= x >> 7; goto **code++;
neg: x = -x; goto **code++;
turn: x = x << 9 | x >> 55; goto **code++;
stop: return x;
}

static NOINLINE u64 run(const unsigned char *pc, u64 sum, int n) {
    void *code[7] = {0};
    for (int i = 0; i < n; i++) {
        u64 next = by_table(pc, sum + i);
        CHECK(next == threaded(code, pc, sum + i));
        sum = next;
    }
    return sum;
}

int main(int argc, char **argv) {
    u64 sum = run(usual, 1, 200000);
    if (FULL) sum = run(rare, sum, 1000);
    printf("%016lx\n", sum);
}
