/* A little of everything that compilers emit: switches, loops, recursion, callbacks from the C library, variable
   arguments, frames of variable size, floating point and thread-local data. Cases build it with unusual flags. */
#include "check.h"
#include <stdarg.h>

static __thread u64 calls = 5;
static unsigned numbers[64];

NOINLINE u64 choose(unsigned kind, u64 x) {
    switch (kind) {
    case 0: return x + 41;
    case 1: return x * 29 + calls++;
    case 2: return x ^ x >> 7;
    case 3: return x + (u64)((x & 1023) * 1.5);
    case 4: return x << 9 | x >> 55;
    case 5: return x + x / 3;
    case 6: return x + strtoul("1234", 0, 5 + x % 9);
    default: return ~x;
    }
}

NOINLINE u64 add_up(int count, ...) {
    va_list rest;
    va_start(rest, count);
    u64 sum = 0;
    while (count--) sum = sum * 3 + va_arg(rest, u64);
    sum += va_arg(rest, double);
    va_end(rest);
    return sum;
}

NOINLINE u64 descend(u64 x, unsigned depth) {
    volatile unsigned char frame[depth * 3000 + 1];
    frame[depth] = x;
    return depth ? descend(x * 5 + 1, depth - 1) + frame[depth] : x;
}

static int compare(const void *a, const void *b) { return *(const unsigned *)a - *(const unsigned *)b; }

NOINLINE u64 shuffle(u64 x, int count) {
    for (int i = 0; i < count; i++) numbers[i] = (numbers[i] * 13 + i + x) & 0xffff;
    qsort(numbers, count, sizeof *numbers, compare);
    return x + numbers[count / 2];
}

static u64 twice(u64 x) { return x * 2 + 1; }
static u64 spell(u64 x) {
    char text[32];
    return x + snprintf(text, sizeof text, "%lu", x) + text[1];
}
static u64 (*volatile steps[])(u64) = {twice, spell};

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) {
        sum = choose(i % (rare ? 9 : 5), sum);
        sum += add_up(7, sum, i, sum, i, sum, i, sum, 2.5);
        sum ^= descend(i, i % (rare ? 5 : 2));
        if (i % 256 == 0) sum = shuffle(sum, rare ? 61 : 32);
        sum += steps[rare & i](sum) >> 3;
    }
    return sum;
}

MAIN(run)
