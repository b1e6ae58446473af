/* Checks that the code after each such call or trap still runs. */
#include "check.h"
#include "context.h"

u64 after_abort(u64, int), ends_in_call(u64), follower(u64), after_traps(u64);

static void step_over(int number, siginfo_t *info, void *context) {
#ifdef __aarch64__
    COUNTER(context) += 4;
#else
    if (number == SIGILL) COUNTER(context) += 2;
#endif
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    struct sigaction action = {.sa_sigaction = step_over, .sa_flags = SA_SIGINFO};
    sigaction(SIGILL, &action, 0);
    sigaction(SIGTRAP, &action, 0);
    for (u64 i = 0; i < rounds; i++) {
        CHECK(after_abort(i, rare) == (rare ? i * 2 + 4 : i + 3));
        CHECK(ends_in_call(i) == i * 2 + 121);
        if (i % 500 == 0) CHECK(after_traps(i) == i + 7);
        sum = sum * 31 + follower(i);
    }
    return sum;
}

MAIN(run)
