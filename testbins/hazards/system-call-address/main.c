/* A system call in the midst of hot code. A signal handler sees where it was made, which has to be in the old code. */
#include "check.h"
#include <signal.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

extern char etext[];
static char *volatile interrupted;

static void handle(int number, siginfo_t *information, void *context) {
#ifdef __aarch64__
    interrupted = (char *)((ucontext_t *)context)->uc_mcontext.pc;
#else
    interrupted = (char *)((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
#endif
}

static inline long send(long process, long number) {
#ifdef __aarch64__
    register long x0 __asm__("x0") = process, x1 __asm__("x1") = number, x8 __asm__("x8") = SYS_kill;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x1), "r"(x8) : "memory");
    return x0;
#else
    long result = SYS_kill;
    __asm__ volatile("syscall" : "+a"(result) : "D"(process), "S"(number) : "rcx", "r11", "memory");
    return result;
#endif
}

NOINLINE u64 step(u64 sum) { return sum % 7 ? sum * 31 : sum / 3; }

NOINLINE u64 work(u64 sum, long process, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) {
        if (i % 100 == 0) sum += send(process, SIGUSR1);
        sum = step(sum + i);
    }
    return sum;
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    CHECK(!sigaction(SIGUSR1, &(struct sigaction){.sa_sigaction = handle, .sa_flags = SA_SIGINFO}, 0));
    sum = work(sum + rare, getpid(), rounds);
    CHECK(interrupted && interrupted < etext);
    return sum;
}

MAIN(run)
