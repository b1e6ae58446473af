/* Works in two threads, a child and a library, and fails if it gets a signal or an interrupted call.

   prog MILLISECONDS     works for so much CPU time in each
   prog input            works until its input ends
   prog listen PATH      works until it is ended, with a socket open
   prog forbid CALL ...  runs a command that may not make a system call */
//# flags: -pthread -fstack-protector-all
//# libs: -lwork
#define _GNU_SOURCE
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define OPAQUE __attribute__((noipa))
typedef unsigned long u64;

u64 in_library(u64);
static long milliseconds = 1000000;
static int awaits_input;
static __thread u64 *own;

OPAQUE u64 often(u64 sum) { return sum * 31 + 1; }
OPAQUE u64 seldom(u64 sum) { return sum * 17 + 2; }
OPAQUE u64 never(u64 sum) { return sum / 3; }
OPAQUE u64 in_thread(u64 sum) { return in_library(sum) + 1; }
OPAQUE u64 in_child(u64 sum) { return sum * 5 + 3; }

/* The odds lie in the heap, behind a thread's own variable. */
OPAQUE u64 in_main(u64 sum) {
    u64 kind = own[own[8]++ % 8];
    return 1 + (kind == 0 ? often(sum) : kind == 1 ? seldom(sum) : never(sum));
}

OPAQUE void *work(void *step) {
    own = calloc(16, sizeof *own);
    own[3] = 1;
    strcpy((char *)&own[9], "a secret of the process");
    struct timespec used;
    struct pollfd input = {0, POLLIN};
    u64 sum = 0, rounds = 0;
    do {
        for (int i = 0; i < 100000; i++, rounds++) sum = ((u64(*)(u64))step)(sum);
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    } while (used.tv_sec * 1000 + used.tv_nsec / 1000000 < milliseconds && !(awaits_input && poll(&input, 1, 0)));
    /* A store of the recorder's would have counted too. */
    if (step == in_main && own[8] != rounds) _exit(3);
    return 0;
}

/* Even a stop that has no handler ends this call. */
static void *sleep_lightly(void *unused) {
    struct epoll_event event;
    epoll_wait(epoll_create1(0), &event, 1, -1);
    _exit(4);
}

static void on_signal(int number) { _exit(5); }

static int forbid(int call, char **command) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, rules})) return 6;
    return execv(command[0], command);
}

int main(int count, char **words) {
    const char *mode = count > 1 ? words[1] : "20";
    if (!strcmp(mode, "forbid")) return forbid(atoi(words[2]), words + 3);
    awaits_input = !strcmp(mode, "input");
    if (atol(mode)) milliseconds = atol(mode);
    for (int number = 1; number < 32; number++)
        if (number != SIGCHLD && number != SIGTERM && number != SIGTRAP) signal(number, on_signal);

    if (!fork()) return work(in_child), 0;
    pthread_t worker, sleeper;
    pthread_create(&worker, 0, work, in_thread);
    pthread_create(&sleeper, 0, sleep_lightly, 0);
    if (!strcmp(mode, "listen")) {
        struct sockaddr_un address = {AF_UNIX};
        strncpy(address.sun_path, words[2], sizeof address.sun_path - 1);
        int listener = socket(AF_UNIX, SOCK_STREAM, 0);
        if (bind(listener, (void *)&address, sizeof address) || listen(listener, 16)) return 7;
    }
    if (awaits_input && write(1, "working\n", 8) < 0) return 8;
    work(in_main);
    int status;
    pthread_join(worker, 0);
    wait(&status);
    puts(status ? "the child failed" : "undisturbed");
    return 0;
}
