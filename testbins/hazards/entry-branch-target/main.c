/* Calls hot functions at their start and, on the rare path, enters the same
   functions two bytes in, where a five-byte jump at the start would lie. */
//# needs x86: a jump covers one instruction on AArch64
#include "check.h"

u64 series(u64), rare_series(u64), scale(u64), rare_scale(u64), offset(u64);
extern u64 (*offset_by)(u64, u64);

int main(int argc, char **argv) {
    u64 sum = 1;
    for (u64 i = 0; i < 200000; i++) {
        u64 n = i % 5 + 1, got = series(n) + scale(i) + offset(i);
        CHECK(got == n * (n + 1) / 2 + i * 5 + 16);
        sum = sum * 31 + got;
    }
    if (FULL)
        for (u64 i = 1; i < 100; i++) {
            CHECK(rare_series(i) == 1000 + i * (i + 1) / 2);
            CHECK(rare_scale(i) == 2007 + i * 4);
            CHECK(offset_by(i, 5) == i + 14);
            sum = sum * 31 + rare_series(i);
        }
    printf("%016lx\n", sum);
}
