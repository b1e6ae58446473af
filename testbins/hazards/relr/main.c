/* Function and label pointers relocated through packed relative relocations (addend in place),
   next to a pointer at an odd address, which the packed form cannot describe. */
//# flags: -Wl,-z,pack-relative-relocs
//# skip if nopie,gold: nothing is packed
//# skip if mold: it leaves out the symbol version that glibc demands
#include "check.h"

static NOINLINE u64 add(u64 x) { return x + 41; }
static NOINLINE u64 mul(u64 x) { return x * 29; }
static NOINLINE u64 neg(u64 x) { return -x; }
static NOINLINE u64 fold(u64 x) { return x ^ x >> 7; }
u64 (*volatile ops[])(u64) = {add, mul, neg};
struct __attribute__((packed)) Odd { char tag; u64 (*volatile op)(u64); };
struct Odd odd __attribute__((aligned(8))) = {1, fold};

static NOINLINE u64 hop(unsigned k, u64 x) {
    static const void *const to[] = {&&a, &&b, &&c};
    goto *to[k];
a: return x + 41;
b: return x * 29;
c: return -x;
}

int main(int argc, char **argv) {
    u64 sum = 1;
    for (int i = 0; i < 200000; i++) {
        CHECK(ops[i & 1](sum) == hop(i & 1, sum));
        sum = odd.op(ops[i & 1](sum + i));
    }
    if (FULL)
        for (int i = 0; i < 1000; i++) {
            CHECK(ops[i % 3](sum) == hop(i % 3, sum));
            sum = odd.op(ops[i % 3](sum + i));
        }
    printf("%016lx\n", sum);
}
