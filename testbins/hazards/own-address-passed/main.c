/* A function hands its own address to a callee, which sets it against the return address. That the callee is asked about
   other functions too does not make the address a mere callback. */
//# stays: measured
//# moves: other
#include "check.h"

typedef u64 Function(u64);

NOINLINE int is_called_from(Function *start) {
    Function *volatile kept = start;
    return (u64)((char *)__builtin_return_address(0) - (char *)kept) < 64;
}

NOINLINE u64 other(u64 x) { return x * 29 + x / 7; }
NOINLINE u64 measured(u64 x) { return is_called_from(measured) + x * 3; }

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum = measured(other(sum));
    __asm__ volatile(".rept 64\nnop\n.endr");
    CHECK(!is_called_from(other));
    return sum;
}

MAIN(run)
