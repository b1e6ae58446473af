/* Calls functions shorter than five bytes, directly and through pointers;
   their neighbours are called only on the rare path. */
//# needs x86: a jump fits into every function on AArch64
#include "check.h"

void nothing(void);
unsigned rare_same(unsigned), next(unsigned), hop(unsigned), triple(unsigned), rare_previous(unsigned);
static unsigned (*volatile ops[])(unsigned) = {next, hop, triple, rare_same, rare_previous};

int main(int argc, char **argv) {
    u64 sum = 1;
    for (unsigned i = 0; i < 200000; i++) {
        nothing();
        CHECK(next(i) == i + 1 && hop(i) == i * 3 && triple(i) == i * 3);
        sum = sum * 31 + ops[i % 3](i);
    }
    if (FULL)
        for (unsigned i = 0; i < 1000; i++) {
            CHECK(rare_same(i) == i && rare_previous(i) == i - 1);
            sum = sum * 31 + ops[i % 5](i);
        }
    printf("%016lx\n", sum);
}
