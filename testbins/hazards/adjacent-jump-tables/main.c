/* Jump tables that lie back to back in read-only data, two of them in one function and two
   with no bounds check, so nothing in the code says where one table ends and the next begins. */
//# moves: run
#include "check.h"

#define CASES(k) \
    case 0: x += 41 + k; break; \
    case 1: x *= 29 + 2 * k; break; \
    case 2: x ^= x >> (7 + k); break; \
    case 3: x = k - x; break; \
    case 4: x = x << (9 + k) | x >> (55 - k); break; \
    case 5: x += x / (3 + k); break; \
    case 6: x -= x >> (2 + k); break; \
    case 7: x ^= 0x5a5a + k; break;

NOINLINE u64 two_tables(unsigned a, unsigned b, u64 x) {
    switch (a) { CASES(0) default: __builtin_unreachable(); }
    switch (b) { CASES(1) default: x++; }
    return x;
}
NOINLINE u64 unchecked(unsigned a, u64 x) {
    switch (a) { CASES(2) default: __builtin_unreachable(); }
    return x;
}
NOINLINE u64 rare_neighbour(unsigned a, u64 x) {
    switch (a) { CASES(3) default: x--; }
    return x;
}

static NOINLINE u64 plain(unsigned a, unsigned k, u64 x) {
    u64 all[] = {x + 41 + k, x * (29 + 2 * k), x ^ x >> (7 + k), k - x, x << (9 + k) | x >> (55 - k),
                 x + x / (3 + k), x - (x >> (2 + k)), x ^ (0x5a5a + k)};
    return all[a];
}

static NOINLINE u64 run(u64 sum, unsigned kinds, unsigned n) {
    for (unsigned i = 0; i < n; i++) {
        unsigned a = i % kinds, b = i / kinds % kinds;
        u64 next = unchecked(a, two_tables(a, b, sum));
        CHECK(next == plain(a, 2, plain(b, 1, plain(a, 0, sum))));
        if (kinds == 8) CHECK(rare_neighbour(a, sum) == plain(a, 3, sum));
        sum = next + i;
    }
    return sum;
}

int main(int argc, char **argv) {
    u64 sum = run(1, 5, 200000);
    if (FULL) sum = run(sum, 8, 1000);
    printf("%016lx\n", sum);
}
