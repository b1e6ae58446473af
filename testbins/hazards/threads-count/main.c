/* Four threads with small stacks run the same code at once, through an indirect call.
   `counted` is entered exactly 200000 times without arguments. */
//# flags: -pthread
//# moves: counted
//# moves if dynamic: work
#include "check.h"
#include <pthread.h>

static pthread_barrier_t gate;
static pthread_t team[4];
static int rare;
NOINLINE u64 counted(u64 x) { return rare ? ~x * 3 : x & 1 ? x * 29 + 1 : x ^ x >> 7 ^ 1; }
static u64 (*volatile op)(u64) = counted;

static void *work(void *seed) {
    u64 x = (u64)seed;
    pthread_barrier_wait(&gate);
    for (int i = 0; i < 50000; i++) x = op(x + i);
    return (void *)x;
}

static NOINLINE u64 round_of_four(u64 sum) {
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 32768);
    for (u64 i = 0; i < 4; i++) CHECK(!pthread_create(&team[i], &small, work, (void *)(sum + i)));
    for (int i = 0; i < 4; i++) {
        void *x;
        CHECK(!pthread_join(team[i], &x));
        sum = sum * 31 + (u64)x;
    }
    return sum;
}

int main(int argc, char **argv) {
    pthread_barrier_init(&gate, 0, 4);
    u64 sum = round_of_four(1);
    if (FULL) { rare = 1; sum = round_of_four(sum); }
    printf("%016lx\n", sum);
}
