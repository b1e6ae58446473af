/* Calls and jumps through pointers, and prints how often it went to each of three targets.
   With an argument, it also makes more pairs of site and target than a table has room for. */
//# flags: -pthread
#include "check.h"
#include <pthread.h>

#define TARGET(name) NOINLINE void name(void) { __asm__ volatile("# " #name); }
TARGET(early) TARGET(usual) TARGET(seldom)

typedef void (*Target)(void);
static const Target volatile targets[] = {early, usual, seldom, (Target)pthread_self};
static u64 totals[4];

NOINLINE void by_register(Target target) { target(); __asm__ volatile(""); }
NOINLINE void by_memory(const Target *table, u64 index) { table[index](); __asm__ volatile(""); }
NOINLINE void by_jump(Target target) { target(); }

/* The first thread's favourite is another than the second's. */
static void *work(void *is_first) {
    const Target table[] = {targets[0], targets[1], targets[2], targets[3]};
    for (u64 i = 0; i < 100000; i++) {
        u64 index = is_first && i < 10000 ? 0 : i % 7 == 0 ? 2 : i % 5 == 0 ? 3 : 1;
        by_register(table[index]), by_memory(table, index), by_jump(table[index]);
        __atomic_fetch_add(&totals[index], 1, __ATOMIC_RELAXED);
    }
    return 0;
}

#define TEN(each, name) each(name##0) each(name##1) each(name##2) each(name##3) each(name##4) \
    each(name##5) each(name##6) each(name##7) each(name##8) each(name##9)
#define EIGHTY(each) TEN(each, a) TEN(each, b) TEN(each, c) TEN(each, d) TEN(each, e) TEN(each, f) TEN(each, g) TEN(each, h)
#define LIST(name) name,
#define CALL(name) many[i]();
EIGHTY(TARGET)
static const Target volatile many[] = {EIGHTY(LIST)};

int main(int argc, char **argv) {
    pthread_t other;
    CHECK(!pthread_create(&other, 0, work, 0));
    work(argv);
    CHECK(!pthread_join(other, 0));
    for (int i = 0; argc > 1 && i < 80; i++) { EIGHTY(CALL) }
    printf("early %lu\nusual %lu\nseldom %lu\n", totals[0], totals[1], totals[2]);
}
