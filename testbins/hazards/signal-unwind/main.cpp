/* A signal handler throws an exception through the signal frame and the interrupted code,
   which must restore saved registers and run the caller's destructor. */
//# flags: -fnon-call-exceptions
//# moves: load
//# skip if libunwind: that unwinder lets no exception out of a signal handler
#include "check.h"
#include <signal.h>

extern "C" u64 load(const u64 *, const u64 *, const u64 *);
static u64 tidied, caught;
struct Guard { ~Guard() { tidied++; } };
static void on_fault(int number) { throw number; }

static NOINLINE u64 guarded(const u64 *a, const u64 *b, const u64 *c) {
    Guard g;
    return load(a, b, c);
}

static NOINLINE u64 run(u64 sum, int rare, u64 n) {
    for (u64 i = 0; i < n; i++) {
        const u64 *third = rare ? (const u64 *)16 : 0;
        try { sum = sum * 31 + guarded(i % 1000 == 1 ? 0 : &i, i % 1000 == 2 ? 0 : &i, third); }
        catch (int number) { caught++; sum += number + i; }
    }
    return sum;
}

int main(int argc, char **argv) {
    struct sigaction action = {};
    action.sa_handler = on_fault;
    action.sa_flags = SA_NODEFER;
    sigaction(SIGSEGV, &action, 0);
    u64 sum = run(1, 0, 200000);
    CHECK(caught == 400 && tidied == 200000);
    if (FULL) {
        sum = run(sum, 1, 100);
        CHECK(caught == 500 && tidied == 200100);
    }
    printf("%016lx\n", sum);
}
