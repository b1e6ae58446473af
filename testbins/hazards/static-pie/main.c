/* A static position-independent program relocates itself, with no loader: its early code runs
   before pointers or thread storage are valid, and it finds its own program headers in memory. */
//# flags: -static-pie
//# skip if nopie,gold: gold cannot link a static PIE
#include "check.h"
#include <link.h>

static __thread u64 seed = 77;
static NOINLINE u64 twice(u64 x) { return x * 2 + seed++; }
static NOINLINE u64 fold(u64 x) { return x ^ x >> 11; }
static NOINLINE u64 spell(u64 x) { char b[32]; return x + snprintf(b, sizeof b, "%lu", x) + strlen(b); }
static u64 (*volatile ops[])(u64) = {twice, fold, spell};

static int holds(struct dl_phdr_info *info, size_t size, void *pc) {
    (void)size;
    for (int i = 0; i < info->dlpi_phnum; i++) {
        const ElfW(Phdr) *p = &info->dlpi_phdr[i];
        if (p->p_type == PT_LOAD && (u64)pc - info->dlpi_addr - p->p_vaddr < p->p_memsz) return 1;
    }
    return 0;
}
static NOINLINE int caller_is_mapped(void) { return dl_iterate_phdr(holds, __builtin_return_address(0)); }

int main(int argc, char **argv) {
    u64 sum = 1;
    for (int i = 0; i < 200000; i++) sum = ops[i & 1](sum + i);
    CHECK(caller_is_mapped());
    if (FULL) {
        for (int i = 0; i < 1000; i++) sum = ops[i % 3](sum + i);
        CHECK(caller_is_mapped());
    }
    printf("%016lx\n", sum);
}
