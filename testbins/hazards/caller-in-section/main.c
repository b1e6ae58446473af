/* Trusts a caller by whether the return address lies in a section of its own. */
//# stays: first second
//# moves: run
#include "check.h"

extern char __start_trusted[], __stop_trusted[];

NOINLINE int is_trusted(void) {
    char *caller = __builtin_return_address(0);
    return caller >= __start_trusted && caller <= __stop_trusted;
}

__attribute__((section("trusted"))) NOINLINE u64 first(u64 value) { return value + is_trusted(); }
__attribute__((section("trusted"))) NOINLINE u64 second(u64 value) { return value * 3 + is_trusted(); }

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum = second(first(sum)) + is_trusted();
    return sum;
}

MAIN(run)
