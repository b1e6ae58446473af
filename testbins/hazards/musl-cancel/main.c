/* musl cancels a blocked thread only if a signal finds it between __cp_begin and __cp_end. */
//# driver: musl-gcc
//# flags: -static
//# skip if clang,pie: musl-gcc wraps GCC, and has no static PIE
//# skip if lld,mold: they keep the interpreter that musl-gcc names, and the program crashes
//# moves: run
#include "check.h"
#include <pthread.h>
#include <unistd.h>

static int ends[2];
static volatile int cleaned;
static void clean(void *unused) { cleaned++; }

static void *wait_for_ever(void *unused) {
    char byte;
    pthread_cleanup_push(clean, 0);
    CHECK(read(ends[0], &byte, 1) < 0);
    pthread_cleanup_pop(0);
    return 0;
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    pthread_t thread;
    void *result;
    CHECK(!pipe(ends) && !pthread_create(&thread, 0, wait_for_ever, 0));
    for (u64 i = 0; i < rounds / 100; i++) sum = sum * 31 + usleep(rare ? 2000 : 0);
    CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED);
    return sum + cleaned;
}

MAIN(run)
