/* A handler that reads the program counter, has a helper count it and returns cannot recover from a fault. Nor is a function
   a handler if it takes a pointer first, whatever it reads behind its third argument. */
//# moves if dynamic: load
#include "check.h"
#include "context.h"

u64 load(const u64 *place);
static u64 (*volatile loader)(const u64 *);
static volatile u64 samples[16];
static u64 (*volatile other)(const u64 *, int, void *);

static NOINLINE void count(const char *counter) { samples[(u64)counter % 16]++; }
static void on_tick(int signal, siginfo_t *info, void *context) { count(COUNTER(context)), samples[0]++; }
static u64 no_handler(const u64 *first, int second, void *third) { return printf("%lu %p\n", *first, COUNTER(third)); }

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    loader = load, other = no_handler;
    sigaction(SIGPROF, &(struct sigaction){.sa_sigaction = on_tick, .sa_flags = SA_SIGINFO}, 0);
    for (u64 i = 0; i < rounds; i++) sum = sum * 31 + loader(&i);
    raise(SIGPROF);
    for (int i = 0; i < 16; i++) sum += samples[i];
    return sum;
}

MAIN(run)
