/* Threads run an interpreter with computed jumps, and the program prints how often each operation followed each other. */
//# flags: -pthread
#include "check.h"
#include <pthread.h>

enum { OPERATIONS = 10, LENGTH = 200000, TEAM = 2 };
static unsigned char code[LENGTH + 1];

NOINLINE void *interpret(void *start) {
    static const void *const labels[] = {&&a, &&b, &&c, &&d, &&e, &&f, &&g, &&h, &&i, &&j, &&end};
    const unsigned char *next = start;
    u64 x = 1;
    goto *labels[*next++];
/* The comment keeps the compiler from joining the jumps. */
#define OPERATION(name, value) \
    name: x = value; { const void *to = labels[*next++]; __asm__ volatile("/* " #name " */" : "+r"(to)); goto *to; }
    OPERATION(a, x * 3) OPERATION(b, x + 77) OPERATION(c, x ^ x >> 3) OPERATION(d, x * 29) OPERATION(e, ~x)
    OPERATION(f, x ^ x << 9) OPERATION(g, x / 3) OPERATION(h, x - 1001) OPERATION(i, x | 64) OPERATION(j, x * x + 1)
end:
    return (void *)x;
}

int main(void) {
    static u64 pairs[OPERATIONS][OPERATIONS + 1];
    for (u64 i = 0, seed = 1, last = 0; i <= LENGTH; last = code[i++]) {
        seed = seed * 6364136223846793005 + 1;
        code[i] = i < LENGTH ? (seed >> 33) % OPERATIONS : OPERATIONS;
        if (i) pairs[last][code[i]] += TEAM;
    }
    pthread_t team[TEAM];
    for (int i = 0; i < TEAM; i++) CHECK(!pthread_create(&team[i], 0, interpret, code));
    for (int i = 0; i < TEAM; i++) CHECK(!pthread_join(team[i], 0));
    for (int i = 0; i < OPERATIONS; i++)
        for (int j = 0; j < OPERATIONS; j++) printf("%lu\n", pairs[i][j]);
}
