/* Passes a token around a ring of threads until its input ends, so that each of them waits all the time.

   Each byte of input is an order, which is answered with a line when it is done:
   d  the first thread starts a daemon, which waits
   c  a thread of the ring starts a child, which works
   w  the daemon works */
//# flags: -pthread
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define OPAQUE __attribute__((noipa))
#define THREADS 8
typedef unsigned long u64;

static int pipes[THREADS][2], bell[2];
static atomic_int wants_child;

OPAQUE u64 often(u64 sum) { return sum * 31 + 1; }
OPAQUE u64 seldom(u64 sum) { return sum * 17 + 2; }
OPAQUE u64 in_daemon(u64 sum) { return sum * 7 + 5; }
OPAQUE u64 in_child(u64 sum) { return sum * 5 + 3; }

OPAQUE void work_and_end(u64 (*step)(u64)) {
    for (u64 sum = 0; clock() < CLOCKS_PER_SEC;)
        for (int i = 0; i < 100000; i++) sum = step(sum);
    _exit(write(1, "done\n", 5) < 0);
}

static void *relay(void *place) {
    u64 own = (u64)place, token;
    while (read(pipes[own][0], &token, sizeof token) == sizeof token) {
        for (int i = 0; i < 8000; i++) token = i % 8 ? often(token) : seldom(token);
        if (atomic_exchange(&wants_child, 0) && !fork()) work_and_end(in_child);
        if (write(pipes[(own + 1) % THREADS][1], &token, sizeof token) < 0) break;
    }
    _exit(3);
}

int main(void) {
    /* Waking an idle core can take longer than a thread's turn. */
    cpu_set_t cores = {0};
    CPU_SET(sched_getcpu(), &cores);
    sched_setaffinity(0, sizeof cores, &cores);
    for (int i = 0; i < THREADS; i++)
        if (pipe(pipes[i])) return 4;
    if (pipe(bell)) return 4;
    for (u64 i = 0; i < THREADS; i++) pthread_create(&(pthread_t){0}, 0, relay, (void *)i);
    if (write(pipes[0][1], &(u64){0}, sizeof(u64)) < 0 || write(1, "working\n", 8) < 0) return 5;
    for (char order; read(0, &order, 1) == 1;) {
        if (order == 'c') {
            wants_child = 1;
        } else if (order == 'w') {
            if (write(bell[1], &order, 1) < 0) return 6;
        } else if (!fork()) {
            close(bell[1]);
            if (!fork() && write(1, "done\n", 5) > 0 && read(bell[0], &order, 1) == 1) work_and_end(in_daemon);
            _exit(0);
        }
    }
    puts("undisturbed");
    return 0;
}
