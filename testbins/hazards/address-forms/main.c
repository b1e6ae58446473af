/* Calls five functions through pointers, which invites moving their addresses, and compares those on the rare path. */
//# needs x86: `page-partners` has the forms of AArch64
#include "check.h"

typedef u64 Op(u64);
Op self_relative, base_relative, biased, interior, undescribed;
void address_by_form(Op **);
static Op *volatile ops[] = {self_relative, base_relative, biased, interior, undescribed};

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum = ops[i % 5](sum);
    if (rare) {
        Op *formed[5];
        address_by_form(formed);
        for (int i = 0; i < 5; i++) sum = sum * 2 + (formed[i] == ops[i]);
    }
    return sum;
}

MAIN(run)
