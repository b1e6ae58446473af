/* Addresses of functions that pass close by a read of bytes, or a change of protection, and go to neither. */
//# moves: late apart
//# moves if dynamic+pie+x86: intercepted
//# flags: -fno-builtin
#include "check.h"
#include <sys/mman.h>

typedef u64 Step(u64);
static Step *volatile steps[3];
static void *volatile known[3];
static char name[8];

NOINLINE u64 late(u64 x) { return x * 29 + x / 7; }
NOINLINE u64 apart(u64 x) { return x * 31 + x / 9; }
NOINLINE u64 intercepted(u64 x) { return x * 37 + x / 11; }

/* The callback is still in its register when `memcpy` is called. */
NOINLINE void define(char *to, const char *from, u64 length, int index, Step *step) {
    steps[index] = step;
    memcpy(to, from, length);
}

/* One way has the callback in the register through which the other way reads. */
NOINLINE void choose(Step *step, const u64 *otherwise) {
    if (__builtin_expect(!otherwise, 1)) steps[1] = step;
    else printf("%lu %s\n", *(const volatile u64 *)otherwise, name);
}

NOINLINE void intercept(int index, void *function) { known[index] = function; }
NOINLINE void intercept_all(void) { intercept(0, mmap), intercept(1, mprotect), intercept(2, intercepted); }

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    define(name, "late", 4, 0, late);
    choose(apart, rare ? &sum : 0);
    intercept_all();
    steps[2] = known[2];
    for (u64 i = 0; i < rounds; i++) sum = steps[i % 3](sum);
    return sum;
}

MAIN(run)
