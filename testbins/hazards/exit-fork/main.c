/* The work is done in forked children, and no process runs exit handlers: one child calls _exit,
   another is killed. `counted` is entered exactly 200000 times without arguments. */
//# moves: counted
#include "check.h"
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

NOINLINE u64 counted(u64 x) { return x & 1 ? x * 29 + 1 : x ^ x >> 7 ^ 1; }

static NOINLINE u64 in_child(u64 sum, int n, int how) {
    int ends[2], status;
    CHECK(!pipe(ends));
    pid_t child = fork();
    CHECK(child >= 0);
    if (!child) {
        for (int i = 0; i < n; i++) sum = counted(sum + i);
        if (write(ends[1], &sum, 8) != 8) _exit(1);
        if (how == 1) raise(SIGKILL);
        if (how == 2) quick_exit(0);
        _exit(0);
    }
    close(ends[1]);
    CHECK(read(ends[0], &sum, 8) == 8 && waitpid(child, &status, 0) == child);
    CHECK(how == 1 ? WIFSIGNALED(status) : status == 0);
    close(ends[0]);
    return sum;
}

int main(int argc, char **argv) {
    u64 sum = in_child(in_child(1, 100000, 0), 100000, 1);
    if (FULL) sum = in_child(sum, 1000, 2);
    printf("%016lx\n", sum);
    fflush(stdout);
    _exit(0);
}
