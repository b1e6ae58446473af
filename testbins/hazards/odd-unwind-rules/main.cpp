/* Throws through both functions on the rare path. */
//# stays: foreign
//# stays if x86: by_counter
#include "check.h"
#include <unwind.h>

extern "C" u64 foreign(u64, int, u64 (*)(u64)), by_counter(u64, int, u64 (*)(u64));
static u64 visits;

extern "C" __attribute__((visibility("hidden"))) _Unwind_Reason_Code
personality(int, _Unwind_Action, _Unwind_Exception_Class, _Unwind_Exception *, _Unwind_Context *context) {
    CHECK(_Unwind_GetIP(context) - _Unwind_GetRegionStart(context) == *(unsigned *)_Unwind_GetLanguageSpecificData(context));
    visits++;
    return _URC_CONTINUE_UNWIND;
}

static u64 calm(u64 i) { return i * 29; }
static u64 angry(u64 i) { throw i; }

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) {
        try { sum = sum * 31 + (i & 1 ? foreign : by_counter)(i, rare, rare ? angry : calm); }
        catch (u64 value) { sum += value; }
    }
    return sum + visits;
}

MAIN(run)
