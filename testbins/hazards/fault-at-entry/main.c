/* A handler that knows faults by the address of a helper's first instruction, which the program registers at run time. */
//# stays: store
//# moves: fill
#include "check.h"
#include "context.h"
#include <setjmp.h>

void store(u64 *place, u64 value);
static void *volatile may_fault;
static sigjmp_buf thrown;

static NOINLINE const char *counter_of(void *context) { return COUNTER(context); }

static void on_fault(int signal, siginfo_t *info, void *context) {
    CHECK((u64)(counter_of(context) - (char *)may_fault) <= 4);
    siglongjmp(thrown, 1);
}

NOINLINE void fill(u64 *place, u64 count) {
    for (u64 i = 0; i < count; i++) store(place, i);
}

NOINLINE void announce(void) { may_fault = store; }

int main(int argc, char **argv) {
    u64 slot;
    fill(&slot, 20000);
    if (FULL) {
        announce();
        sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO}, 0);
        if (!sigsetjmp(thrown, 1)) fill(0, 1);
    }
    printf("%lu\n", slot);
}
