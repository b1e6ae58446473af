/* Loads and divisions throw, from a signal handler, to landing pads in their own function. */
//# flags: -fnon-call-exceptions
//# skip if clang: it makes no landing pads for instructions other than calls
//# moves: _Z5riskyPVmmi
#include "check.h"
#include <signal.h>

static u64 trail;
struct Guard { u64 id; ~Guard() { trail = trail * 3 + id; } };
static void on_fault(int number) { throw number; }

NOINLINE u64 risky(volatile u64 *pointer, u64 divisor, int rare) {
    Guard outer{1};
    u64 value = 7;
    try { value += *pointer; } catch (int) { value = 100; }
    if (rare) {
        Guard inner{2};
        value += 1000 / (divisor - 1);
    }
    return value / divisor;
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    struct sigaction action = {};
    action.sa_handler = on_fault;
    action.sa_flags = SA_NODEFER;
    sigaction(SIGSEGV, &action, 0);
    sigaction(SIGFPE, &action, 0);
    for (u64 i = 0; i < rounds; i++) {
        try { sum = sum * 31 + risky(i % 300 ? &i : 0, i % 200, rare); }
        catch (int number) { sum += number; }
    }
    return sum + trail;
}

MAIN(run)
