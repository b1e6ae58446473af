/* Finds its tests among its own dynamic symbols, and must meet each once, at the function's address. It also imports
   a function that names frames by those symbols. */
//# flags: -rdynamic -Wl,--hash-style=both
//# moves: run
//# needs dynamic: it looks at the dynamic symbols
#include "check.h"
#include <execinfo.h>
#include <link.h>

NOINLINE u64 test_one(u64 x) { return x * 3 + 1; }
NOINLINE u64 test_two(u64 x) { return x ^ x >> 5; }

static int walk(struct dl_phdr_info *own, size_t size, void *sum) {
    const ElfW(Sym) *symbols = 0;
    const char *names = 0;
    unsigned count = 0;
    for (ElfW(Dyn) *entry = _DYNAMIC; entry->d_tag; entry++) {
        if (entry->d_tag == DT_SYMTAB) symbols = (void *)entry->d_un.d_ptr;
        if (entry->d_tag == DT_STRTAB) names = (void *)entry->d_un.d_ptr;
        if (entry->d_tag == DT_HASH) count = ((unsigned *)entry->d_un.d_ptr)[1];
    }
    for (const ElfW(Sym) *symbol = symbols; symbol < symbols + count; symbol++) {
        if (strncmp(names + symbol->st_name, "test_", 5)) continue;
        printf("%s at %lx, %lu bytes\n", names + symbol->st_name, symbol->st_value, symbol->st_size);
        *(u64 *)sum = ((u64(*)(u64))(own->dlpi_addr + symbol->st_value))(*(u64 *)sum);
    }
    return 1;
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum = test_two(test_one(sum));
    if (rare) dl_iterate_phdr(walk, &sum);
    if (!sum) backtrace_symbols_fd(0, 0, 2);
    return sum;
}

MAIN(run)
