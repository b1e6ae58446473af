/* Short enough to be stepped through from its first instruction, as it has no C library. */
#define NOINLINE __attribute__((noipa))

volatile unsigned sink;

NOINLINE void never(unsigned value) { sink = value; }
NOINLINE void seldom(unsigned value) { sink += value; }
NOINLINE void often(unsigned value) { sink ^= value; }

NOINLINE unsigned hottest(unsigned value) {
    if (value == 1) never(value);
    if (value % 16 == 3) seldom(value);
    for (unsigned round = value >> 30; round > 0; round--) sink++;
    if (value >> 8 & 7) often(value);
    if (value == 2) never(sink);
    return value * 1664525 + 1013904223;
}

void _start(void) {
    unsigned value = 12345;
    for (int round = 0; round < 1000; round++) value = hottest(value);
    __asm__ volatile("syscall" : : "a"(60), "D"(0));
    __builtin_unreachable();
}
