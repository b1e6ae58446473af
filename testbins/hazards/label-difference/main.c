/* A table of label differences (&&a - &&b) is folded to plain numbers by the assembler:
   no relocation marks it, and it is right only while the blocks keep their distances. */
//# moves if x86+pie+gcc: step
#include "check.h"

static const unsigned char usual[] = {0, 2, 4, 2, 0, 5}, rare[] = {1, 0, 3, 4, 1, 5};

static NOINLINE u64 step(const unsigned char *pc, u64 x) {
    static const int gap[] = {&&add - &&add, &&neg - &&add, &&mul - &&add,
                              &&turn - &&add, &&fold - &&add, &&stop - &&add};
#define NEXT goto *(&&add + gap[*pc++])
    NEXT;
add: x += 41; NEXT;
neg: x = -x; NEXT;
mul: x *= 29; NEXT;
turn: x = x << 9 | x >> 55; NEXT;
fold: x ^= x >> 7; NEXT;
stop: return x;
}

static NOINLINE u64 plain(const unsigned char *pc, u64 x) {
    for (; *pc != 5; pc++)
        x = *pc == 0 ? x + 41 : *pc == 1 ? -x : *pc == 2 ? x * 29 : *pc == 3 ? x << 9 | x >> 55 : x ^ x >> 7;
    return x;
}

static NOINLINE u64 run(const unsigned char *pc, u64 sum, int n) {
    for (int i = 0; i < n; i++) {
        u64 next = step(pc, sum + i);
        CHECK(next == plain(pc, sum + i));
        sum = next;
    }
    return sum;
}

int main(int argc, char **argv) {
    u64 sum = run(usual, 1, 200000);
    if (FULL) sum = run(rare, sum, 1000);
    printf("%016lx\n", sum);
}
