/* XRay's runtime patches the entries and exits that a section lists. */
//# flags: -fxray-instrument -fxray-modes=none
//# skip if gcc: only Clang has XRay
//# stays: traced
//# skip if arm+libgcc: its runtime comes with compiler-rt
#include "check.h"
#include <xray/xray_interface.h>

static volatile u64 events;
[[clang::xray_never_instrument]] static void on_event(int, XRayEntryType) { events = events + 1; }

extern "C" [[clang::xray_always_instrument]] NOINLINE u64 traced(u64 x) {
    __asm__ volatile("" : : : "memory");
    return x * 29 + 1;
}

[[clang::xray_never_instrument]] NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    if (rare) CHECK(__xray_set_handler(on_event) && __xray_patch() == SUCCESS);
    for (u64 i = 0; i < rounds; i++) sum = traced(sum + i);
    CHECK(events == rare * rounds * 2);
    return sum;
}

[[clang::xray_never_instrument]] MAIN(run)
