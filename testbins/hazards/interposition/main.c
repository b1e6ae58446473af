/* Symbols must go on binding as the loader decides, and `dladdr` must still name a function by its address. */
//# libs: -rdynamic -lfirst
#include "check.h"
#include <dlfcn.h>

u64 through_library(u64), kept(u64);
extern u64 (*volatile kept_pointer)(u64);
NOINLINE u64 overridden(u64 x) { return x * 3 + x / 5; }

static int is_named(void *address, const char *name) {
    Dl_info info;
    return dladdr(address, &info) && info.dli_sname && !strcmp(info.dli_sname, name) && info.dli_saddr == address;
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) {
        CHECK(through_library(i) == overridden(i) + kept(kept(i)) + 5);
        sum = sum * 31 + through_library(sum);
    }
    CHECK(kept_pointer == kept);
    if (rare) CHECK(is_named(dlsym(RTLD_NEXT, "kept"), "kept") && is_named((void *)overridden, "overridden"));
    if (rare) CHECK(((u64 (*)(u64))dlsym(RTLD_NEXT, "overridden"))(1) == 2);
    return sum;
}

MAIN(run)
