/* A function starts with no-ops that the program later replaces, as live patching and tracing do. */
//# stays: patchable
#include "check.h"
#include "patch.h"

__attribute__((patchable_function_entry(8, 0))) NOINLINE u64 patchable(u64 x) {
    __asm__ volatile("" : "+r"(x) : : "memory");
    return x * 29 + 1;
}

extern void *const __start___patchable_function_entries[];

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    if (rare) patch(__start___patchable_function_entries[0], ADD_SEVEN);
    for (u64 i = 0; i < rounds; i++) {
        CHECK(patchable(i) == (rare ? i + 7 : i * 29 + 1));
        sum = sum * 31 + i;
    }
    return sum;
}

MAIN(run)
