/* Indirect functions: the resolvers run while the loader is still relocating, before any
   constructor or entry point, and one of them makes an indirect call of its own. */
#include "check.h"

typedef u64 Op(u64);
static NOINLINE u64 mul(u64 x) { return x * 29 + 1; }
static NOINLINE u64 fold(u64 x) { return x ^ x >> 7; }
static NOINLINE u64 wrong(u64 x) { return x; }
static NOINLINE int probe(void) { volatile int yes = 1; return yes; }
Op *pick_usual(void) { return probe() ? mul : wrong; }
Op *pick_rare(void) { int (*volatile ask)(void) = probe; return ask() ? fold : wrong; }
u64 usual(u64) __attribute__((ifunc("pick_usual")));
u64 rare(u64) __attribute__((ifunc("pick_rare")));

int main(int argc, char **argv) {
    Op *volatile pointer = usual;
    u64 sum = 1;
    for (int i = 0; i < 200000; i++) {
        CHECK(pointer(sum) == sum * 29 + 1);
        sum = usual(sum + i);
    }
    if (FULL)
        for (int i = 0; i < 1000; i++) {
            CHECK(rare(sum) == (sum ^ sum >> 7));
            sum = rare(usual(sum));
        }
    printf("%016lx\n", sum);
}
