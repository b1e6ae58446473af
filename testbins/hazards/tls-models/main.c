/* Thread-local accesses are fixed sequences with padding prefixes, which linkers rewrite into odd instructions. */
//# flags: -pthread -fPIC
//# libs: -lstorage
//# moves: work
#include "check.h"
#include <pthread.h>

extern __thread u64 general;
__thread u64 own = 13;
static __thread __attribute__((aligned(64))) u64 zeroed[100];
u64 stir(u64, int);

static void *work(void *rare) {
    for (u64 i = 0; i < 5000; i++) own = own * 31 + stir(i, rare != 0) + general + zeroed[i % 100]++;
    return (void *)own;
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    pthread_t thread;
    void *result;
    CHECK(!pthread_create(&thread, 0, work, (void *)(u64)rare) && !pthread_join(thread, &result));
    return sum * 31 + (u64)result + (u64)work(0);
}

MAIN(run)
