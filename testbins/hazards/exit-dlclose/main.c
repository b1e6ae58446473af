/* Loads, runs and unloads a library four times, with a change of directory before the end;
   the library's `counted` is entered exactly 200000 times without arguments. */
#include "check.h"
#include <dlfcn.h>
#include <unistd.h>

static NOINLINE u64 visit(u64 sum, int rare, int n) {
    void *lib = dlopen("libplugin.so", RTLD_NOW);
    CHECK(lib);
    u64 (*op)(u64, int) = (u64 (*)(u64, int))dlsym(lib, "counted");
    CHECK(op && op(0, 0) == 1);
    for (int i = 1; i < n; i++) sum = op(sum, rare);
    CHECK(!dlclose(lib));
    return sum;
}

int main(int argc, char **argv) {
    u64 sum = 1;
    for (int i = 0; i < 4; i++) sum = visit(sum, 0, 50000);
    if (FULL) sum = visit(sum, 1, 1000);
    CHECK(!chdir("/"));
    printf("%016lx\n", sum);
}
