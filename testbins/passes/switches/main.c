/* A switch of which training takes three cases, none of them half of the time. */
#include "check.h"

static volatile u64 notes[8];

NOINLINE u64 choose(unsigned key, u64 x) {
    switch (key) {
    case 0: return x * 3 + notes[0]++;
    case 1: return (x ^ x >> 7) + notes[1]++;
    case 2: return x * 11 - notes[2]++;
    case 3: return (x << 3 | x >> 61) + notes[3]++;
    case 4: return ~x + notes[4]++;
    case 5: return x / 7 + notes[5]++;
    case 6: return x * x + notes[6]++;
    default: return x;
    }
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    static const volatile unsigned char usual[] = {1, 4, 1, 6, 4};
    for (u64 i = 0; i < rounds; i++) sum = choose(rare ? i % 9 : usual[i % 5], sum + i);
    return sum;
}

MAIN(run)
