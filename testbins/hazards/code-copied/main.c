/* Copies a hot function's bytes into fresh memory and runs the copy, as small code generators
   do; a relative jump written over the function's start would go astray in the copy. */
//# stays: stencil
#include "check.h"
#include <sys/mman.h>

typedef u64 Op(u64, int);
Op stencil;
extern const int stencil_size;

static NOINLINE Op *copy(void) {
    Op *volatile from = stencil;
    void *page = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(page != MAP_FAILED);
    memcpy(page, (void *)from, stencil_size);
    CHECK(!mprotect(page, 4096, PROT_READ | PROT_EXEC));
    __builtin___clear_cache(page, (char *)page + stencil_size);
    return (Op *)page;
}

int main(int argc, char **argv) {
    Op *op = copy();
    u64 sum = 1;
    for (int i = 0; i < 200000; i++) {
        CHECK(op(sum, 0) == sum * 29 + 1);
        sum = stencil(sum + i, 0);
    }
    if (FULL) {
        op = copy();
        CHECK(op(sum, 1) == ~sum * 29 + 1);
        sum = stencil(sum, 1);
    }
    printf("%016lx\n", sum);
}
