/* One stored return address is no sign of a table, unless a static relocation shows that it is no chance. */
//# flags: -Wl,--emit-relocs
//# stays: absolute relative
//# needs dynamic: the C library has relocated distances of its own
#include "check.h"

void absolute(void), relative(void);
extern char *const absolute_site;
extern const int relative_site;
static int is_rare;

NOINLINE void collect(void) {
    char *site = __builtin_return_address(0);
    CHECK(!is_rare || site == absolute_site || site == (char *)&relative_site + relative_site);
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    is_rare = rare;
    for (u64 i = 0; i < rounds; i++) absolute(), relative(), sum = sum * 31 + i;
    return sum;
}

MAIN(run)
