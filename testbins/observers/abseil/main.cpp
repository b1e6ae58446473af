// Names its own stack as Abseil's failure handler does, from trained code and from untrained.
//# flags: -std=c++17
//# libs: -labsl_symbolize
#include "absl/debugging/symbolize.h"
#include "check.h"
#include <execinfo.h>

char zeros[5 << 20];

extern "C" {
NOINLINE void report() {
    void *frames[3];
    for (int index = 0, count = backtrace(frames, 3); index < count; index++) {
        char name[200] = "?";
        absl::Symbolize(static_cast<char *>(frames[index]) - 1, name, sizeof name);
        puts(name);
    }
}

NOINLINE u64 inner(u64 round, int rare) {
    if (round == 999) report();
    if (rare && round == 9) report(), report();
    return ++zeros[round];
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum += inner(i, rare);
    return sum;
}
}

MAIN(run)
