// Functions that only a virtual table or the initializer array names, and one that a table of callbacks does.
// No target of the virtual call is usual enough for a guard.
#include "check.h"

struct Step {
    virtual u64 apply(u64 x) = 0;
};

#define STEP(n) \
    struct Step##n : Step { \
        u64 apply(u64 x) override __asm__("apply" #n); \
    }; \
    NOINLINE u64 Step##n::apply(u64 x) { return x * n + (x >> n); }
STEP(3) STEP(5) STEP(7) STEP(9) STEP(11)

static Step *volatile steps[5];

extern "C" {
NOINLINE u64 callback(u64 x) { return x * 13 + (x >> 2); }
u64 (*volatile callbacks[])(u64) = {callback};

__attribute__((constructor)) NOINLINE void initialize() {
    Step *made[] = {new Step3, new Step5, new Step7, new Step9, new Step11};
    for (int i = 0; i < 5; i++) steps[i] = made[i];
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum = steps[i % 5]->apply(sum + rare);
    return callbacks[0](sum);
}
}

MAIN(run)
