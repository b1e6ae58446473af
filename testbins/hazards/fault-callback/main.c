/* The handler itself reads no program counter. It passes the context on to a callback, which takes a pointer first and
   knows faults by the address of a helper's first instruction. */
//# stays: store
//# moves: fill
#include "check.h"
#include "context.h"
#include <setjmp.h>

struct guard { void *may_fault; sigjmp_buf thrown; };

void store(u64 *place, u64 value);
static struct guard guard, *volatile current = &guard;
static void (*volatile callback)(struct guard *, siginfo_t *, void *);

static void recover(struct guard *guard, siginfo_t *info, void *context) {
    CHECK((u64)(COUNTER(context) - (char *)guard->may_fault) <= 4);
    siglongjmp(guard->thrown, 1);
}

static void on_fault(int signal, siginfo_t *info, void *context) { callback(current, info, context); }

NOINLINE void fill(u64 *place, u64 count) {
    for (u64 i = 0; i < count; i++) store(place, i);
}

NOINLINE void announce(void) { current->may_fault = store; }

int main(int argc, char **argv) {
    u64 slot;
    fill(&slot, 20000);
    if (FULL) {
        announce();
        callback = recover;
        sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO}, 0);
        if (!sigsetjmp(guard.thrown, 1)) fill(0, 1);
    }
    printf("%lu\n", slot);
}
