/* Tests whether pointers to functions lie within a section of their own, and within the image. */
//# moves: run
#include "check.h"

#define TRUSTED __attribute__((section("trusted"))) NOINLINE
extern char __start_trusted[], __stop_trusted[], __executable_start[], end[];

TRUSTED u64 first(u64 x) { return x + 1; }
TRUSTED u64 second(u64 x) { return x * 3; }
TRUSTED u64 third(u64 x) { return x ^ x >> 9; }
NOINLINE u64 foreign(u64 x) { return x * 5 + 1; }
u64 (*volatile handlers[])(u64) = {first, second, third, foreign};

NOINLINE int lies_in(void *pointer, char *start, char *stop) { return start <= (char *)pointer && (char *)pointer < stop; }

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum = handlers[i % 4](sum);
    for (int i = 0; rare && i < 4; i++) {
        CHECK(lies_in(handlers[i], __start_trusted, __stop_trusted) == (i < 3));
        CHECK(lies_in(handlers[i], __executable_start, end));
    }
    return sum;
}

MAIN(run)
