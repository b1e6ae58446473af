/* `main` and the threads start by calling code without an unwind entry, which for all we know reads their flags. */
//# flags: -pthread
#include "check.h"
#include <pthread.h>

u64 unknown(void);
static __thread volatile u64 sink;

NOINLINE void counted(u64 i) { sink = i; }

static void *work(void *unused) {
    for (u64 i = unknown(); i < 3000000; i++) counted(i);
    return unused;
}

int main(void) {
    pthread_t thread;
    CHECK(!unknown() && !pthread_create(&thread, 0, work, 0));
    work(0);
    pthread_join(thread, 0);
}
