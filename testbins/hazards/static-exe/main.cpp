/* A fully static program: no dynamic section, C library assembly and indirect functions inside,
   and an unwinder that may find frames through a list registered at start-up, not a header table. */
//# flags: -static
//# skip if pie: see static-pie
//# moves: _Z7measuremi
#include "check.h"

static char text[64];

NOINLINE u64 measure(u64 i, int mode) {
    memset(text, 'a' + i % 26, i % 60);
    text[i % 60] = 0;
    if (i % 512 == 7) throw i;
    if (mode && i % 3 == 0) throw (int)snprintf(text, sizeof text, "%lu %.2f", i, i / 8.0);
    u64 n = strlen(text);
    CHECK(n == i % 60);
    return n;
}

NOINLINE u64 run(u64 sum, int mode, u64 n) {
    for (u64 i = 0; i < n; i++) {
        try { sum = sum * 31 + measure(i, mode); }
        catch (u64 v) { sum += v; }
        catch (int v) { sum ^= v; }
    }
    return sum;
}

MAIN(run)
