/* Checks that %r11 survives calls, although the calling convention does not keep it. */
//# moves: holder closed forced described above_saver
//# needs x86: no register is taken at calls on AArch64 but the link register
#include "check.h"

u64 holder(u64), two_exits(u64);

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) {
        u64 x = rare ? i / 2 * 128 + i % 2 : i;
        CHECK(holder(x) == 5 * two_exits(x) + x + 7);
        sum = sum * 31 + x;
    }
    return sum;
}

MAIN(run)
