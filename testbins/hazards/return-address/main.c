/* Checks code that reads, changes or discards return addresses. */
#include "check.h"

u64 own_address(u64), through_helper(u64), data_after_call(u64, int), left_early(u64), push_and_return(u64);

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) {
        CHECK(own_address(i) == 0x1122334455 + i);
        CHECK(through_helper(i) == 0x1122334455 - i);
        CHECK(data_after_call(i, rare) == i + 0x90909090 + rare * 0x1e9);
        CHECK(left_early(i) == i + 5);
        sum = sum * 31 + push_and_return(i);
    }
    return sum;
}

MAIN(run)
