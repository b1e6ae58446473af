/* Virtual table slots are compared with function addresses: by the compiler, to guess a call's target, and here by the
   program too. Pointers to members keep a flag in bit 0, and this program keeps tags in an aligned function's low bits. */
#include "check.h"

struct Shape {
    virtual u64 area(u64 x) const { return x * 3 + 1; }
    NOINLINE u64 plain(u64 x) const { return x * 5 + x / 9; }
};
struct Square : Shape {
    NOINLINE u64 area(u64 x) const override { return x * x + x / 7; }
};
extern "C" void square_area() __asm__("_ZNK6Square4areaEm");

static Shape shape;
static Square square;
static Shape *volatile shapes[] = {&shape, &square};
static u64 (Shape::*volatile members[])(u64) const = {&Shape::plain, &Shape::area};

__attribute__((aligned(256))) NOINLINE u64 aligned(u64 x) { return x ^ x >> 7; }
static u64 (*volatile aligned_pointer)(u64) = aligned;

NOINLINE bool is_square(const Shape *shape) { return **(void (***)())shape == square_area; }

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) {
        const Shape *one = shapes[i & 1];
        sum = (one->*members[i >> 1 & 1])(one->area(sum)) + i;
        volatile u64 tagged = (u64)aligned_pointer | (i & 255);
        sum = ((u64 (*)(u64))(tagged & -256ul))(sum);
        if (rare) CHECK(is_square(one) == (i & 1) && members[0] == &Shape::plain);
    }
    return sum;
}

MAIN(run)
