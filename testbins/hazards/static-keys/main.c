/* `asm goto` with a no-op that the program later turns into a jump, from a table in the style of Linux. */
//# stays: keyed
#include "check.h"
#include "patch.h"

#ifdef __aarch64__
#define NOP "nop"
#else
#define NOP ".byte 0x0f, 0x1f, 0x44, 0, 0"
#endif

struct Key { int site, target; };
extern const struct Key __start___jump_table[], __stop___jump_table[];

NOINLINE u64 keyed(u64 x) {
    x = x * 29 + x / 7;
    __asm__ goto("1: " NOP "\n"
                 ".pushsection __jump_table, \"aR\"; .long 1b - ., %l0 - .; .popsection" : : : : enabled);
    return x;
enabled:
    return x + 1000;
}

static void enable(const struct Key *key) {
    char *site = (char *)&key->site + key->site, *target = (char *)&key->target + key->target;
#ifdef __aarch64__
    unsigned jump = 0x14000000 | (target - site) / 4 & 0x3ffffff;
#else
    struct __attribute__((packed)) { unsigned char opcode; int distance; } jump = {0xe9, target - site - 5};
#endif
    patch(site, &jump, sizeof jump);
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (const struct Key *key = __start___jump_table; rare && key < __stop___jump_table; key++) enable(key);
    for (u64 i = 0; i < rounds; i++) sum = keyed(sum + i);
    return sum;
}

MAIN(run)
