/* Signal handlers that compare the interrupted address with known ones. Training sends no signal. */
#include "check.h"
#include "context.h"
#include <unistd.h>

long try_load(const u64 *), bracketed_kill(long, long);
extern const int fault_table[2];
extern const char bracket_begin[], bracket_end[];

static void on_signal(int number, siginfo_t *info, void *context) {
    const char **pc = &COUNTER(context);
    if (number == SIGUSR1) {
        CHECK(bracket_begin <= *pc && *pc < bracket_end);
    } else {
        CHECK(*pc == (const char *)fault_table + fault_table[0]);
        *pc = (const char *)fault_table + fault_table[1];
    }
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO};
    sigaction(SIGSEGV, &action, 0);
    sigaction(SIGUSR1, &action, 0);
    for (u64 i = 0; i < rounds; i++) {
        sum = sum * 31 + try_load(rare && i % 10 == 0 ? 0 : &i);
        if (i % 100 == 0) CHECK(!bracketed_kill(getpid(), rare ? SIGUSR1 : 0));
    }
    return sum;
}

MAIN(run)
