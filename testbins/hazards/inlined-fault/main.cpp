/* A tiny callee faults, and the signal handler throws. Wherever its instructions end up, the caller's destructor must
   run and its handler must find its registers. */
//# flags: -fnon-call-exceptions
//# skip if clang: Clang has no exceptions from instructions other than calls
#include "check.h"
#include <signal.h>

static u64 tidied;
struct Guard {
    ~Guard() { tidied++; }
};
static void on_fault(int number) { throw number; }

NOINLINE u64 load(const volatile u64 *p) { return *p + 1; }

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    struct sigaction action = {};
    action.sa_handler = on_fault;
    action.sa_flags = SA_NODEFER;
    sigaction(SIGSEGV, &action, nullptr);
    for (u64 i = 0; i < rounds; i++) {
        try {
            Guard guard;
            sum = sum * 31 + load(i % (rare ? 3 : 5000) == 1 ? nullptr : &i);
        } catch (int number) {
            sum += number + i;
        }
    }
    return sum + tidied;
}

MAIN(run)
