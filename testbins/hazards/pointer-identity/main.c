/* A function has one address, whether it is taken in hot code, cold code, data, another module
   or by name; and two functions with identical bodies have different addresses. */
//# libs: -rdynamic -lpeer
#include "check.h"
#include <dlfcn.h>

typedef u64 Op(u64);
Op in_lib, twin, through_hook;
int which(Op *);
NOINLINE u64 in_prog(u64 x) { return x * 29 + 7; }
NOINLINE u64 rare_in_prog(u64 x) { return x ^ x >> 7; }
u64 hook(u64 x) { return x + 1000; }
static Op *volatile stored[] = {in_prog, twin, in_lib};

static NOINLINE u64 rare(u64 sum) {
    CHECK(which(rare_in_prog) == 3 && which(in_prog) == 1 && stored[0] == in_prog);
    CHECK(dlsym(RTLD_DEFAULT, "in_prog") == (void *)stored[0]);
    CHECK(dlsym(RTLD_DEFAULT, "in_lib") == (void *)in_lib);
    return rare_in_prog(sum);
}

int main(int argc, char **argv) {
    u64 sum = 1;
    for (int i = 0; i < 200000; i++) {
        CHECK(which(in_prog) == 1 && which(in_lib) == 2 && which(twin) == 0);
        CHECK(stored[0] == in_prog && stored[0] != stored[1] && stored[2] == in_lib);
        CHECK(through_hook(sum) == sum + 1001);
        sum = stored[i % 3](sum);
    }
    if (FULL) sum = rare(sum);
    printf("%016lx\n", sum);
}
