/* Each indirect call looks for a signature before its target, and traps if the type there is wrong. A target that has
   lost its signature passes unchecked, so the program also makes a wrong call and expects the trap. */
//# flags: -fsanitize=function -fsanitize-trap=function
//# skip if gcc: only Clang has this check
#include "check.h"
#include <setjmp.h>
#include <signal.h>

static sigjmp_buf recovery;
static void on_trap(int number) { siglongjmp(recovery, number); }
static NOINLINE u64 mul(u64 x) { return x * 29 + x / 7; }
static u64 (*volatile op)(u64) = mul;

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum = op(sum + i);
    signal(SIGILL, on_trap);
    signal(SIGTRAP, on_trap);
    if (rare && !sigsetjmp(recovery, 1)) {
        ((void (*)(int))op)(1);
        CHECK(!"the wrong call was let through");
    }
    return sum;
}

MAIN(run)
