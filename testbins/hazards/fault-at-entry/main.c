/* A handler that knows faults by the address of a helper's first instruction, which the program registers at run time. */
//# stays: store
//# moves: fill
#include "check.h"
#include <setjmp.h>
#include <signal.h>
#include <ucontext.h>

void store(u64 *place, u64 value);
static void *volatile may_fault;
static sigjmp_buf thrown;

static NOINLINE char *counter_of(const mcontext_t *context) {
#ifdef __aarch64__
    return (char *)context->pc;
#else
    return (char *)context->gregs[REG_RIP];
#endif
}

static void on_fault(int signal, siginfo_t *info, void *context) {
    CHECK((u64)(counter_of(&((ucontext_t *)context)->uc_mcontext) - (char *)may_fault) <= 4);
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
