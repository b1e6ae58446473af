/* Exceptions cross between a rewritten executable and a rewritten library, in both directions. */
//# libs: -lthrower
#include "check.h"
#include <stdexcept>

u64 call_back(u64 (*)(u64), u64, int);

static u64 callback(u64 i) {
    if (i % 100 == 7) throw std::invalid_argument("caught in the library");
    if (i % 100 == 8) throw i;
    return i * 29;
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) {
        try { sum = sum * 31 + call_back(callback, i, rare); }
        catch (const std::exception &error) { sum += strlen(error.what()); }
        catch (u64 value) { sum ^= value; }
    }
    return sum;
}

MAIN(run)
