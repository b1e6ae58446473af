/* Control returns a second time from setjmp, to a label from a nested frame, and from vfork. */
//# moves: attempt descend
#include "check.h"
#include <setjmp.h>
#include <sys/wait.h>
#include <unistd.h>

static jmp_buf recovery;
static void *light[5];

NOINLINE u64 descend(u64 i, int depth) {
    if (depth) return descend(i * 3 + 1, depth - 1) ^ i;
    if (i % 7 == 0) longjmp(recovery, 1 + i % 3);
    return i;
}

NOINLINE u64 attempt(u64 i) {
    switch (setjmp(recovery)) {
    case 0: return descend(i, i % 3) + 1;
    case 1: return 1000;
    default: return 2000;
    }
}

#if defined(__aarch64__) && defined(__clang__)
#define __builtin_setjmp(buffer) _setjmp(recovery)
#define __builtin_longjmp(buffer, value) _longjmp(recovery, value)
#endif

NOINLINE void leave(u64 i) { if (i % 5 == 0) __builtin_longjmp(light, 1); }

NOINLINE u64 attempt_lightly(u64 i) {
    if (__builtin_setjmp(light)) return 3000;
    leave(i);
    return 1;
}

NOINLINE u64 in_child(int code) {
    int status;
    pid_t child = vfork();
    if (!child) _exit(code);
    CHECK(waitpid(child, &status, 0) == child);
    return WEXITSTATUS(status);
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum = sum * 31 + attempt(i) + attempt_lightly(rare ? i : 1);
    return sum + in_child(3 + rare);
}

MAIN(run)
