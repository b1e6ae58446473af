// A personality routine of the program's own, which knows its frame by address.
//# stays: guarded
//# moves: run
#include "check.h"
#include <unwind.h>

extern "C" {
u64 guarded(u64);
static u64 (*volatile known)(u64) = guarded;
static int recognised;

__attribute__((visibility("hidden"), used))
_Unwind_Reason_Code recognise(int, _Unwind_Action, _Unwind_Exception_Class, _Unwind_Exception *, _Unwind_Context *frame) {
    recognised += _Unwind_GetRegionStart(frame) == (u64)known;
    return _URC_CONTINUE_UNWIND;
}

NOINLINE u64 work(u64 value) {
    if (value == 0) throw 1;
    return value * 31 + 1 | 1;
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    try {
        for (u64 i = 0; i < rounds; i++) sum = guarded(rare && i == 9 ? 0 : sum);
    } catch (int) {
        CHECK(recognised == 2);
    }
    return sum;
}
}

MAIN(run)
