/* A branch into the middle of an instruction, behind its `lock` prefix. Both ways have to keep their meaning. */
//# needs x86: no other instruction set has such a prefix
//# flags: -pthread
//# moves: bump
#include "check.h"
#include <pthread.h>

void bump(u64 rounds, u64 *other);
extern u64 total;
extern int threaded;
static u64 other;

static void *work(void *unused) {
    bump(300000, &other);
    return unused;
}

int main(int argc, char **argv) {
    work(0);
    if (FULL) {
        pthread_t thread;
        threaded = 1;
        CHECK(!pthread_create(&thread, 0, work, 0));
        work(0);
        CHECK(!pthread_join(thread, 0));
    }
    printf("%lu %lu\n", total, other);
}
