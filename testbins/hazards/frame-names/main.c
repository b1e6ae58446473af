/* Asks the C library for the names of its frames, which are in new code. Only dynamic symbols can give them. */
//# needs dynamic: it uses dladdr
//# flags: -rdynamic
//# moves: run
#include "check.h"
#include <dlfcn.h>
#include <execinfo.h>

NOINLINE u64 describe(void) {
    void *frames[3], *copy[3];
    Dl_info info;
    CHECK(backtrace(frames, 3) == 3);
    memcpy(copy, frames, sizeof copy);
    char **names = backtrace_symbols(frames, 3);
    CHECK(!memcmp(copy, frames, sizeof copy));
    for (int index = 0; index < 3; index++) {
        *strchr(names[index], ')') = 0;
        puts(strchr(names[index], '('));
        CHECK(dladdr((char *)frames[index] - 1, &info) && info.dli_saddr == dlsym(RTLD_DEFAULT, info.dli_sname));
        puts(info.dli_sname);
    }
    CHECK(dladdr(stdout, &info) && !dladdr(&info, &info));
    return 1;
}

NOINLINE u64 inner(u64 value, int wanted) { return value * 31 + (wanted ? describe() : 0); }

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum = inner(sum, i == 7) + i;
    return sum;
}

MAIN(run)
