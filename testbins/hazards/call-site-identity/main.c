/* Trackers that know a call site by its return address. Each site must have one, whatever is duplicated, inlined or
   guarded around it, and whether control comes through new code or has strayed into the old. */
//# moves: joined polymorphic
#include "check.h"

static struct { void *site; u64 count; } sites[32];
static int used;

static inline __attribute__((always_inline)) u64 note(void *site, u64 value) {
    int index = 0;
    while (index < used && sites[index].site != site) index++;
    if (index == used) sites[used++].site = site;
    sites[index].count++;
    return value + 1;
}

NOINLINE u64 track(u64 value) { return note(__builtin_return_address(0), value); }
NOINLINE u64 track_too(u64 value) { return note(__builtin_return_address(0), value * 3); }
NOINLINE u64 small(u64 value) { __asm__ volatile(""); return value % 8; }
NOINLINE u64 large(u64 value) { __asm__ volatile(""); return value % 64; }
NOINLINE u64 seldom(u64 value) { __asm__ volatile(""); return value / 3; }

/* Its fast path has two ways out. */
NOINLINE u64 mostly_quick(u64 value) {
    if (value % 16 == 1) return track(value);
    if (value % 16 == 2) return track_too(value);
    return value;
}

NOINLINE u64 joined(u64 value) { return track(value % 3 ? small(value) : large(value)) + 1; }

NOINLINE u64 rejoined(u64 value, int rare) {
    if (__builtin_expect(rare, 0)) value = seldom(value) + seldom(value + 1);
    /* Long enough that the compiler makes no second call itself. */
    __asm__ volatile("" : "+r"(value));
    value = (value * value / 7 + value / 11) % 1000003;
    return track(value) + 1;
}

static u64 (*volatile trackers[])(u64) = {track, track, track_too, mostly_quick, seldom};
NOINLINE u64 polymorphic(u64 value, int kinds) { return trackers[value % kinds](value) + 1; }

/* The call is too short for a jump, and the rare path leads straight to it. */
NOINLINE u64 cramped(u64 (*next)(u64), u64 value, int rare, int rounds) {
    for (int round = 0; round < rounds; round++) {
        if (__builtin_expect(rare, 0)) value = seldom(value);
        value = next(value);
    }
    return value;
}

int main(int argc, char **argv) {
    u64 sum = 0;
    for (int rare = 0; rare <= FULL; rare++)
        for (u64 i = 0; i < 20000; i++)
            sum += joined(i) + rejoined(i, rare && i % 2) + polymorphic(i, 4 + rare) + mostly_quick(i) +
                   cramped(trackers[0], i, rare, i % 3);
    for (int index = 0; index < used; index++) printf("site %d: %lu\n", index, sites[index].count);
    printf("%016lx\n", sum);
}
