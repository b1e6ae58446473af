/* Has calls that the optimizer inlines, tests for their targets or shares, in all the places where that hides a transfer
   of the original. It has no C library, and so can be stepped through from its first instruction. */
#ifdef __clang__
#define NOINLINE __attribute__((noinline))
#else
#define NOINLINE __attribute__((noipa))
#endif

volatile unsigned sink;

NOINLINE void leaf(void) { sink++; }
NOINLINE void other_leaf(void) { sink ^= 5; }
NOINLINE void framed(void) { leaf(), other_leaf(), sink--; }
NOINLINE void returns_early(unsigned value) {
    if (value >> 9 & 15) return;
    framed(), sink += value;
}
NOINLINE void forwards(unsigned value) { returns_early(value); }

NOINLINE unsigned usual(unsigned value) { return value + sink; }
NOINLINE unsigned second(unsigned value) { return framed(), value ^ sink; }
NOINLINE unsigned rare(unsigned value) { return value * sink; }
NOINLINE unsigned rarer(unsigned value) { return value - sink; }
NOINLINE unsigned third(unsigned value) { return value | sink; }
NOINLINE unsigned fourth(unsigned value) { return value & sink; }
unsigned (*volatile table[16])(unsigned) = {usual,  usual,  usual,  usual,  usual, usual, usual, usual,
                                            second, second, second, second, rare,  rarer, third, fourth};

/* One case outweighs the rest, and another is only usual. */
NOINLINE void choose(unsigned kind) {
    switch (kind) {
    case 0: sink += 11; break;
    case 1: sink ^= 13; break;
    case 2: sink *= 17; break;
    case 3: sink >>= 1; break;
    case 4: sink |= 19; break;
    case 5: sink &= 23; break;
    }
}
volatile unsigned char kinds[32] = {1, 1, 1, 1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 5};

NOINLINE unsigned step(unsigned value) {
    leaf(), leaf();
    if (value >> 12 & 1) other_leaf();
    if (__builtin_expect(value >> 13 & 7, 0)) framed(), leaf();
    if (__builtin_expect(value >> 16 & 7, 0)) returns_early(value);
    if (__builtin_expect(value >> 19 & 7, 0)) framed();
    for (unsigned round = value >> 30; round > 0; round--) forwards(value + (round << 9));
    for (int shift = 7; shift < 27; shift += 5) choose(kinds[value >> shift & 31]);
    sink = table[value >> 24 & 15](value);
    return value * 1664525 + 1013904223;
}

void _start(void) {
    unsigned value = 12345;
    for (int round = 0; round < 150; round++) value = step(value);
    __asm__ volatile("syscall" : : "a"(60), "D"(0));
    __builtin_unreachable();
}
