/* A thread that exits unwinds its stack and runs C's cleanups, which have a personality routine of their own. */
//# flags: -fexceptions -pthread
//# moves: nest
//# skip if libunwind+dynamic: the C library cancels threads with its own unwinder
#include "check.h"
#include <pthread.h>

static u64 trail;
static void tidy(u64 *id) { trail = trail * 31 + *id; }

NOINLINE u64 nest(u64 depth, int leave) {
    __attribute__((cleanup(tidy))) u64 id = depth;
    if (depth) return nest(depth - 1, leave) * 3 + 1;
    if (leave) pthread_exit(0);
    return 1;
}

static void *work(void *depth) {
    for (int i = 0; i < 1000; i++) trail += nest(i % 4, 0);
    return (void *)nest((u64)depth, depth != 0);
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < 5; i++) {
        pthread_t thread;
        CHECK(!pthread_create(&thread, 0, work, (void *)(i * rare)) && !pthread_join(thread, 0));
    }
    return sum + trail;
}

MAIN(run)
