/* The rarer parts of exception tables: specifications, catch-all handlers with a null type, and calls that the table
   leaves out on purpose, so that an exception through them ends the program. */
//# flags: -std=c++14 -w
//# moves: _Z8filteredmi
#include "check.h"
#include <exception>
#include <setjmp.h>

static u64 trail;
static jmp_buf recovery;
struct Guard { ~Guard() { trail = trail * 3 + 1; } };

NOINLINE u64 thrower(u64 i, int mode) {
    if (i % 64 == 1) throw (int)i;
    if (mode && i % 64 == 2) throw 2.5;
    if (mode && i % 64 == 3) throw "text";
    return i * 29;
}

NOINLINE u64 filtered(u64 i, int mode) throw(int, double) {
    Guard guard;
    return thrower(i, mode) + 1;
}

NOINLINE u64 sealed(u64 i, int mode) noexcept { return thrower(i, mode) + 2; }

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    std::set_unexpected([] { throw -1; });
    std::set_terminate([] { longjmp(recovery, 1); });
    for (u64 i = 0; i < rounds; i++) {
        try { sum = sum * 31 + filtered(i, rare) + sealed(i * 64, rare); }
        catch (int value) { sum += value; }
        catch (...) { sum ^= 0x55; }
    }
    if (rare && !setjmp(recovery)) {
        try { sealed(1, 0); } catch (...) {}
        CHECK(!"an exception left a noexcept function");
    }
    return sum + trail;
}

MAIN(run)
