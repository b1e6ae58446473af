/* Spends its time in one function, and leaks from another. With `crash` it dumps core. */
#include "check.h"

volatile char zeros[300000];

NOINLINE char *leak(int size) {
    char *block = malloc(size);
    block[0] = zeros[size]++;
    return block;
}

NOINLINE u64 spin(u64 rounds) {
    u64 sum = 0;
    for (u64 i = 0; i < rounds; i++) sum += zeros[i % 64] + i / 3;
    return sum;
}

int main(int argc, char **argv) {
    const char *mode = argc > 1 ? argv[1] : "";
    u64 sum = 0;
    for (int i = 1; i <= 100; i++) sum += leak(i)[0] + spin(strcmp(mode, "long") ? 100 : 3000000);
    if (!strcmp(mode, "crash")) abort();
    printf("%lu\n", sum);
}
