/* A collector that looks up its return address, on the rare path only. */
//# stays: absolute relative based counted
//# moves if x86: run
#include "check.h"

void absolute(void), relative(void), based(void), counted(void);
extern char *const absolute_sites[6][2];
extern const int relative_sites[6][2], based_sites[6][2];
extern const struct { char *function; int offsets[6][2]; } counted_sites;
static int is_rare;

NOINLINE void collect(void) {
    char *site = __builtin_return_address(0);
    const int (*volatile based_table)[2] = based_sites;
    int found = !is_rare;
    for (int index = 0; !found && index < 6; index++)
        found = site == absolute_sites[index][0] || site == (char *)relative_sites[index] + relative_sites[index][0] ||
                site == (char *)based_table + based_table[index][0] ||
                site == counted_sites.function + counted_sites.offsets[index][0];
    CHECK(found);
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    is_rare = rare;
    for (u64 i = 0; i < rounds; i++) absolute(), relative(), based(), counted(), sum = sum * 31 + i;
    return sum;
}

MAIN(run)
