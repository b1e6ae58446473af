/* The label that a switch counts its entries from is also in a table of computed gotos. */
//# moves if gcc: evaluate
#include "check.h"

enum { ADD, RESUME, LOOP, HALT };
NOINLINE int step(int value) { __asm__ volatile(""); return value + 1; }

#define CASE(n) case n: sum = sum * (2 * n + 3) + step(n); goto *targets[*next++];

NOINLINE u64 evaluate(const unsigned char *code, u64 sum, u64 rounds) {
    static const void *const targets[] = {&&add, &&resume, &&loop, &&halt};
    const unsigned char *next = code;
    goto *targets[*next++];
resume:
    switch (rounds % 16) {
        CASE(0) CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12) CASE(13)
    }
add: sum += 5; goto *targets[*next++];
loop: if (--rounds) next = code; goto *targets[*next++];
halt: return sum;
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) { return evaluate((const unsigned char[]){ADD, RESUME, LOOP, HALT}, sum, rounds); }

MAIN(run)
