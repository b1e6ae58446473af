/* Replaces functions on the rare path only, by writing jumps over their entries. One is named by a table. */
//# stays: limit other_limit
//# moves: run
#include "check.h"
#include "patch.h"

NOINLINE u64 limit(u64 value) { __asm__ volatile("" : : : "memory"); return value % 7 + 100; }
NOINLINE u64 other_limit(u64 value) { __asm__ volatile("" : : : "memory"); return value % 9 + 200; }
NOINLINE u64 fixed_limit(u64 value) { return 1; }

static NOINLINE void replace(char *old, char *new) {
#ifdef __aarch64__
    unsigned jump = 0x14000000 | (new - old) / 4 & 0x3ffffff;
#else
    struct __attribute__((packed)) { char opcode; int distance; } jump = {0xe9, new - old - 5};
#endif
    patch(old, &jump, sizeof jump);
}

struct { void *old, *new; } volatile fixes[] = {{other_limit, fixed_limit}};

NOINLINE void apply_fixes(void) {
    replace((char *)limit, (char *)fixed_limit);
    replace(fixes[0].old, fixes[0].new);
}

NOINLINE u64 run(u64 sum, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum += limit(i) + other_limit(i);
    return sum;
}

int main(int argc, char **argv) {
    if (FULL) apply_fixes();
    printf("%lu\n", run(0, 20000));
}
