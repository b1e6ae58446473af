/* The bytes of `hot` are part of the checksum, so no jump may be written over them. */
#include "check.h"

u64 hot(u64), first_bytes(void);

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum = hot(sum + i);
    return sum + first_bytes();
}

MAIN(run)
