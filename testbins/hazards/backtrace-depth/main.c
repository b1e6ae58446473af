/* backtrace() must count every frame, through functions with early returns (remembered unwind
   states), variable-sized frames and realigned stacks, from both their usual and rare blocks. */
//# moves: nest aligned
#include "check.h"
#include <execinfo.h>

static volatile u64 sink;
static NOINLINE int depth(int look) {
    void *frames[64];
    return look ? backtrace(frames, 64) : 0;
}
static NOINLINE int aligned(int look, int rare) {
    volatile char small[look + rare + 8];
    volatile u64 wide[8] __attribute__((aligned(64)));
    small[0] = wide[0] = look;
    int d = rare ? depth(look * 2) + 100 : depth(look);
    sink += wide[0] + small[0];
    return d;
}
static NOINLINE int nest(int n, int look, int rare) {
    int d;
    if (n == 0) {
        d = aligned(look, rare);
        sink++;
        return d;
    }
    if (rare) {
        u64 a = sink, b = sink * 3;
        d = nest(n - 1, look, rare);
        sink = a + b + n;
        return d;
    }
    d = nest(n - 1, look, 0);
    sink += n;
    return d;
}

int main(int argc, char **argv) {
    int base = depth(1);
    u64 sum = 1;
    for (int i = 0; i < 200000; i++) {
        int look = i % 101 == 0, d = nest(i % 6, look, 0);
        if (look) { CHECK(d - base == i % 6 + 2); sum = sum * 31 + d - base; }
    }
    if (FULL)
        for (int i = 0; i < 60; i++) {
            int d = nest(i % 6, 1, 1);
            CHECK(d - base == i % 6 + 102);
            sum = sum * 31 + d - base;
        }
    printf("%016lx\n", sum);
}
