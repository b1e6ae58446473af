// Return addresses signed with either key, in leaves too. A timer unwinds the stack at arbitrary instructions, which
// fails unless each row knows whether the address is signed, and where added code has left it.
//# flags: -mbranch-protection=pac-ret+leaf+b-key+bti
//# skip if libunwind: that unwinder takes an interrupted instruction for a call, and reads the row before it
//# moves: descend
#include "check.h"
#include <signal.h>
#include <sys/time.h>
#include <unwind.h>

static volatile int is_inside, samples, lost;
static void *volatile bottom;

static _Unwind_Reason_Code look(_Unwind_Context *frame, void *found) {
    if ((void *)_Unwind_GetIP(frame) == bottom) *(bool *)found = true;
    return *(bool *)found ? _URC_END_OF_STACK : _URC_NO_REASON;
}

static void sample(int) {
    bool found = false;
    if (!is_inside) return;
    _Unwind_Backtrace(look, &found);
    samples = samples + 1;
    lost = lost + !found;
}

extern "C" u64 descend(u64 sum, int depth, bool throws);
static u64 (*volatile pointer)(u64, int, bool) = descend;

extern "C" NOINLINE u64 descend(u64 sum, int depth, bool throws) {
    if (depth == 0 && throws) throw sum;
    if (depth == 0) return sum * 3;
    return (sum & 1 ? pointer(sum / 2 + depth, depth - 1, throws) : descend(sum + 7, depth - 1, throws)) ^ depth;
}

NOINLINE static void keep_busy() {
    bottom = __builtin_return_address(0);
    is_inside = 1;
    for (u64 i = 0; samples < 300; i++) pointer(i, 4, false);
    is_inside = 0;
}

static u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds / 200; i++) {
        try {
            sum += descend(sum + i, 5, rare || i == 7);
        } catch (u64 thrown) {
            sum ^= thrown;
        }
    }
    itimerval often = {{0, 300}, {0, 300}}, never = {};
    signal(SIGALRM, sample);
    setitimer(ITIMER_REAL, &often, nullptr);
    keep_busy();
    setitimer(ITIMER_REAL, &never, nullptr);
    CHECK(lost == 0);
    return sum;
}

MAIN(run)
