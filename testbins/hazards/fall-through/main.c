/* Enters a chain of assembly functions at several points; each runs on into the next,
   so the chain works only if that hidden edge is kept. */
#include "check.h"

u64 rare_top(u64, int), top(u64, int), middle(u64, int), bottom(u64);

int main(int argc, char **argv) {
    u64 sum = 1;
    for (u64 i = 0; i < 200000; i++) {
        CHECK(bottom(i) == i * 5 + 1 && middle(i, 0) == (i + 7) * 5 + 1);
        CHECK(top(i, 0) == (i * 3 + 8) * 5 + 1);
        sum = top(sum + i, 0);
    }
    if (FULL)
        for (u64 i = 0; i < 1000; i++) {
            CHECK(rare_top(i, 0) == top((i ^ 0x55) + 1000, 0));
            CHECK(middle(i, 1) == (3 - (i + 7)) * 5 + 1);
            sum = rare_top(sum, 1);
        }
    printf("%016lx\n", sum);
}
