/* As CPython's destructors do, a function asks another whether it is the one that an object names. On AArch64 the call
   is a load from a slot and then an indirect one. */
//# flags: -fPIC -fno-plt
//# moves if dynamic: destroy
#include "check.h"

typedef u64 Destructor(void *, u64);

NOINLINE int is_of_type(Destructor **type, Destructor *wanted) { return *type == wanted; }
NOINLINE u64 other(void *type, u64 x) { return x; }
NOINLINE u64 destroy(void *type, u64 x) { return is_of_type(type, destroy) ? x * 29 + x / 7 : x / 3; }

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    Destructor *type = rare ? other : destroy;
    for (u64 i = 0; i < rounds; i++) sum = destroy(&type, sum + i);
    return sum;
}

MAIN(run)
