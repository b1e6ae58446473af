/* Enters `counted` a known number of times, and ends in the way that its first argument names.
   Usage: prog MODE ROUNDS */
//# flags: -pthread
#include "check.h"
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

enum { TEAM = 4 };
static u64 rounds;
static volatile u64 sink;
static jmp_buf recovery;

NOINLINE void every_third(u64 i) { sink = i; }

NOINLINE void counted(u64 i) {
    if (i % 3 == 0) every_third(i);
    sink = i + 1;
}

NOINLINE void by_pointer(u64 i) { sink = i + 2; }
static void (*volatile pointer)(u64) = by_pointer;

NOINLINE void *work(void *unused) {
    for (u64 i = 0; i < rounds; i++) {
        counted(i);
        pointer(i);
    }
    return 0;
}

NOINLINE void maybe_leave(u64 i) { if (i % 2) longjmp(recovery, 1); }

NOINLINE void left_half_the_time(u64 i) {
    maybe_leave(i);
    sink = i + 3;
}

static void wait_for_children(void) {
    int status;
    while (wait(&status) > 0) CHECK(status == 0);
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    const char *mode = argv[1];
    rounds = atol(argv[2]);
    work(0);
    if (!strcmp(mode, "_exit")) _exit(0);
    if (!strcmp(mode, "kill")) raise(SIGKILL);
    if (!strcmp(mode, "exec")) CHECK(!execl("/proc/self/exe", argv[0], "return", argv[2], NULL));
    if (!strcmp(mode, "fork")) {
        /* The parent works again while its children do. */
        int is_child = 0;
        for (int i = 0; i < TEAM && !is_child; i++) is_child = !fork();
        work(0);
        wait_for_children();
    }
    if (!strcmp(mode, "threads")) {
        pthread_t team[TEAM];
        for (int i = 0; i < TEAM; i++) CHECK(!pthread_create(&team[i], 0, work, 0));
        for (int i = 0; i < TEAM; i++) CHECK(!pthread_join(team[i], 0));
    }
    if (!strcmp(mode, "longjmp"))
        for (volatile u64 i = 0; i < rounds; i++)
            if (!setjmp(recovery)) left_half_the_time(i);
}
