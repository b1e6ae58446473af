/* A runtime that, on the rare path only, looks its return addresses up in a table of offsets from `managed`.
   Cases supply the table under the name that a real runtime gives it. */
#include "check.h"

int managed(int);
extern const int site_offsets[2];

NOINLINE int collect(int rare) {
    long at = (char *)__builtin_return_address(0) - (char *)managed;
    if (rare) CHECK(at == site_offsets[0] || at == site_offsets[1]);
    return 1 + rare;
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum = sum * 31 + managed(rare);
    return sum;
}

MAIN(run)
