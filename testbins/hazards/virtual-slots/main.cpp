// Things that look like a virtual table and hold values, and virtual functions whose address the program also has.
//# flags if gcc: -Wno-pmf-conversions
//# moves: run
#include "check.h"
#include <typeinfo>

extern "C" char __executable_start[], end[];

struct Shape {
    virtual u64 step(u64 x);
    virtual u64 inherited(u64 x);
};
struct Circle : Shape {
    u64 step(u64 x) override;
};
NOINLINE u64 Shape::step(u64 x) { return x * 3 + 1; }
NOINLINE u64 Shape::inherited(u64 x) { return x ^ x >> 9; }
NOINLINE u64 Circle::step(u64 x) { return x * 5 + 2; }
Shape *volatile shapes[] = {new Shape, new Circle};

NOINLINE u64 copy_value(u64 x) { return x + 7; }
NOINLINE u64 drop_value(u64 x) { return x * 9; }
struct Erased {
    long size;
    const std::type_info *type;
    u64 (*operations[2])(u64);
};
extern const Erased erased;
const Erased erased = {0, &typeid(Circle), {copy_value, drop_value}};
const Erased *volatile value = &erased;

static void *slot(Shape *shape, int index) { return (*reinterpret_cast<void ***>(shape))[index]; }

extern "C" NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum = value->operations[i % 2](shapes[i % 2]->inherited(shapes[i % 2]->step(sum)));
    if (!rare) return sum;
    for (auto operation : value->operations) CHECK((char *)operation > __executable_start && (char *)operation < end);
    CHECK(slot(shapes[0], 0) != slot(shapes[1], 0) && slot(shapes[0], 1) == slot(shapes[1], 1));
#ifndef __clang__
    CHECK(slot(shapes[1], 0) == (void *)&Circle::step);
#endif
    return sum;
}

MAIN(run)
