/* An interpreter whose handlers end in indirect tail calls through a table: the jumps look like
   a switch, every dispatch enters a function by pointer, and the stack must not grow. */
//# moves: fold again
#include "check.h"

#if __has_attribute(musttail)
#define TAIL __attribute__((musttail))
#else
#define TAIL
#endif
typedef u64 Op(const unsigned char *pc, u64 x, u64 left);
static Op *const ops[6];
#define NEXT(x) TAIL return ops[*pc](pc + 1, x, left)

static u64 add(const unsigned char *pc, u64 x, u64 left) { NEXT(x + left); }
static u64 mul(const unsigned char *pc, u64 x, u64 left) { NEXT(x * 29); }
static u64 fold(const unsigned char *pc, u64 x, u64 left) { NEXT(x ^ x >> 7); }
static u64 neg(const unsigned char *pc, u64 x, u64 left) { NEXT(-x); }
static u64 odd_only(const unsigned char *pc, u64 x, u64 left) {
    if (x & 1) { TAIL return mul(pc, x, left); }
    NEXT(x);
}
static u64 again(const unsigned char *pc, u64 x, u64 left) {
    if (!--left) return x;
    pc -= 4;
    NEXT(x);
}
static Op *const ops[6] = {add, mul, fold, neg, odd_only, again};
static const unsigned char usual[] = {0, 1, 2, 5}, rare[] = {3, 4, 0, 5};

int main(int argc, char **argv) {
    u64 sum = ops[usual[0]](usual + 1, 1, 400000), want = 1;
    for (u64 left = 400000; left; left--) { want = (want + left) * 29; want ^= want >> 7; }
    CHECK(sum == want);
    if (FULL) {
        sum = ops[rare[0]](rare + 1, sum, 400000);
        for (u64 left = 400000; left; left--) want = (want & 1 ? -want * 29 : -want) + left;
        CHECK(sum == want);
    }
    printf("%016lx\n", sum);
}
