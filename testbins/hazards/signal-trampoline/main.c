/* Unwinders recognise a signal frame by the bytes of its trampoline, so those must stay as they are. */
//# flags: -s
//# needs x86: on AArch64 the kernel supplies the trampoline
#include "check.h"
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

void return_from_signal(void);
static volatile u64 handled;

static void on_signal(int number) {
    CHECK(!memcmp(__builtin_return_address(0), "\x48\xc7\xc0\x0f\0\0\0\x0f\x05", 9));
    handled += number;
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    enum { HAS_RESTORER = 0x4000000 };
    struct { void (*handler)(int); u64 flags; void (*restorer)(void); u64 mask; } action =
        {on_signal, HAS_RESTORER, return_from_signal, 0};
    CHECK(!syscall(SYS_rt_sigaction, SIGUSR1 + 2 * rare, &action, 0, 8));
    for (u64 i = 0; i < rounds / 20; i++) raise(SIGUSR1 + 2 * rare);
    return sum + handled;
}

MAIN(run)
