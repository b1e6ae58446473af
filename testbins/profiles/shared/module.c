/* One of several modules that a generator has filled with the same code. NAME is its way in, and KIND its own part. */
#define NOINLINE __attribute__((noipa))

#define HELPER(name, a, b)                                      \
    static NOINLINE long name(long value) {                     \
        for (int step = 0; step < a; step++)                    \
            value = value % b ? value * a + 1 : value / b + step; \
        return value & 0xffff;                                  \
    }
HELPER(parse, 3, 7)
HELPER(convert, 5, 11)
HELPER(release, 9, 13)

static NOINLINE long own(long value) {
#ifdef NEXT
    if (value == 77777) value = parse(value);
#endif
#if KIND == 1
    while (value > 100) value = value & 1 ? value >> 3 : value - 91;
#elif KIND == 2
    for (int bit = 0; bit < 9; bit++) value ^= value & 1 << bit ? 0x51f3 : value << 2;
#else
    if (value % 5 == 0) return convert(value) * convert(value + 1);
#endif
    return value;
}

long NAME(long rounds) {
    long sum = 0;
    for (long round = 0; round < rounds; round++) sum += own(release(convert(parse(round))));
    return sum;
}
