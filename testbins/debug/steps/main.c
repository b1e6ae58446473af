// What a debugging session meets. Training passes no argument; with one, `mix` takes a path that never ran, and
// finishes in its old copy. The tests find lines by the words in capitals.
#include <stdio.h>

#define SCALE 3
#define SEPARATE __attribute__((noinline))

struct pair { int low, high; };

static volatile int factor = 7;
volatile int sink;

int other(int value);

static inline __attribute__((always_inline)) int twice(int half) {
    sink = half; // TWICE
    return half * 2;
}

SEPARATE int mix(int first, int is_rare) {
    int local = twice(first) + factor;
    sink = local;
    if (is_rare) {
        printf("rare %d\n", local); // RARE
        local += 100;
    }
    local += other(local); // JOIN
    sink = local; // LATE
    return local + first;
}

SEPARATE int total(int count) {
    int values[count];
    for (int index = 0; index < count; index++) values[index] = other(index) * SCALE;
    sink = count; // ARRAY
    int sum = 0;
    for (int index = 0; index < count; index++) sum += other(values[index]);
    return sum;
}

SEPARATE int leaf(const struct pair *pair, int bias) { return (sink = bias) + pair->low * pair->high; } // LEAF

// The argument is gone during the call, so only the caller's call site knows it.
SEPARATE int forget(int gone) {
    return other(gone + 1) + 1;
}

SEPARATE void untrained(void) {
    printf("%d\n", mix(40, 0)); // UNTRAINED
}

int (*volatile pointer)(int, int) = mix;
int (*volatile by_pointer)(int) = total;

int main(int argc, char **argv) {
    int sum = 0, rounds = argc > 1 ? 3 : 5000;
    for (int round = 0; round < rounds; round++) {
        struct pair pair = {round, round + 2};
        sum += pointer(round, argc > 1 && round == 1);
        sum += mix(round + 10, 0);
        sum += leaf(&pair, round + 20); // CALL
        sum += by_pointer(4);
        sum += forget(1234);
    }
    if (argc > 1 && argv[1][0]) untrained();
    printf("%d\n", sum);
    return 0;
}
