/* A program with a library. Given a number, it starts itself that many times more, as test runners do. */
//# libs: -lwork
#include "check.h"
#include <sys/wait.h>
#include <unistd.h>

u64 work(u64 value);

static NOINLINE u64 stir(u64 value) {
#ifdef NEXT_RELEASE
    if (value % 1021 == 0) value ^= value >> 7;
#endif
    if (value % 64 == 0) return value * 7 + 3;
    return value * 31 + (value >> 9);
}

NOINLINE u64 interpret(u64 value) {
    for (int step = 0; step < 5; step++) value = value % 3 ? stir(value) : value + 1;
    return value;
}

int main(int argc, char **argv) {
    u64 sum = 1;
    for (int round = 0; round < 10000; round++) sum = work(interpret(sum));
    printf("%016lx\n", sum);
    fflush(stdout);
    for (int child = argc > 1 ? atoi(argv[1]) : 0; child > 0; child--) {
        int status;
        if (fork() == 0) _exit(execl(argv[0], argv[0], (char *)0));
        CHECK(wait(&status) > 0 && status == 0);
    }
}
