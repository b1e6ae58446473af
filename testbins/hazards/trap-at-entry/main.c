/* A handler that only notes the program counter still gets past a breakpoint, and the program may know its address. */
//# stays: trap
//# needs x86: elsewhere a breakpoint strikes again
#include "check.h"
#include "context.h"

u64 trap(u64);
static u64 (*volatile probe)(u64);
static const char *volatile trapped_at;

static void on_trap(int signal, siginfo_t *info, void *context) { trapped_at = COUNTER(context); }

NOINLINE void announce(void) { probe = trap; }

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds / 100; i++) {
        sum = probe(sum);
        CHECK((u64)(trapped_at - (char *)probe) <= 5);
    }
    return sum;
}

__attribute__((constructor)) static void install(void) {
    sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = on_trap, .sa_flags = SA_SIGINFO}, 0);
}

int main(int argc, char **argv) {
    announce();
    printf("%016lx\n", run(1, FULL, 20000));
}
