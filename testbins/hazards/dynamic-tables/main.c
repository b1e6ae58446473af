/* Measures the loader's tables by the distances between them. */
//# needs dynamic: it looks at the dynamic tables
//# flags: -rdynamic -Wl,--hash-style=both
//# moves: run
#include "check.h"
#include <link.h>

static u64 table(long tag) {
    const ElfW(Dyn) *entry = _DYNAMIC;
    while (entry->d_tag && entry->d_tag != tag) entry++;
    return entry->d_un.d_ptr;
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    static const long tags[] = {DT_HASH, DT_GNU_HASH, DT_STRTAB, DT_VERSYM, DT_JMPREL};
    for (u64 i = 0; i < rounds; i++) sum = sum * 31 + i;
    for (int index = 0; rare && index < sizeof tags / sizeof *tags; index++)
        printf("%ld\n", table(tags[index]) - table(DT_SYMTAB));
    return sum;
}

MAIN(run)
