/* Each binary has these functions. The one that COUNTED names is entered once for each round. */
#include "check.h"

static NOINLINE void every_third(u64 i) { __asm__ volatile("" : : "r"(i)); }

NOINLINE void COUNTED(u64 i) {
    if (i % 3 == 0) every_third(i);
    __asm__ volatile("");
}

static void (*volatile pointer)(u64) = COUNTED;

/* `each` may lead into another binary. */
static NOINLINE void work(u64 rounds, void (*each)(void)) {
    for (u64 i = 0; i < rounds; i++) {
        pointer(i);
        if (each && i % 1024 == 0) each();
    }
}
