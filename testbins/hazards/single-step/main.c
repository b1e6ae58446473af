/* Stops after every instruction, as a sampling profiler might, and unwinds from there. The walk must always reach the
   caller with its saved registers intact, also from the jumps and counters that a rewriter adds. */
//# moves: work choose
//# needs x86: it sets the trap flag
//# skip if libunwind: that unwinder takes the interrupted instruction for a call
#include "check.h"
#include <signal.h>
#include <unwind.h>

enum { TRAP_FLAG = 0x100, RBP = 6 };
static volatile int stepping;
static u64 frame, steps;

static _Unwind_Reason_Code look(struct _Unwind_Context *context, void *found) {
    static u64 previous;
    /* The outermost frames are those whose stack lies above the frame of `traced`. */
    if (_Unwind_GetCFA(context) == frame + 16) *(int *)found = previous == frame;
    previous = _Unwind_GetGR(context, RBP);
    return _Unwind_GetCFA(context) > frame ? _URC_END_OF_STACK : _URC_NO_REASON;
}

static void on_step(int number) {
    int found = 0;
    if (!stepping) return;
    _Unwind_Backtrace(look, &found);
    CHECK(found);
    steps++;
}

NOINLINE u64 choose(u64 kind, u64 x) {
    switch (kind) {
    case 0: return x + 41;
    case 1: return x * 29;
    case 2: return x ^ x >> 7;
    case 3: return x / 3;
    case 4: return x << 9 | x >> 55;
    case 5: return x % 1001;
    default: return ~x;
    }
}
static u64 (*volatile op)(u64, u64) = choose;

NOINLINE u64 work(u64 x, u64 i, int rare) {
    if (i % 3 == 0) return x + 1;
    for (u64 j = 0; j < i % 4; j++) x += (long)x < 0 ? choose(i % 5, x) : (long)x > 0 ? op(j, x) : 7;
    return rare ? choose(i % 8, x) * i : op(i % 4, x);
}

static inline void flip_trap_flag(void) {
    __asm__ volatile("sub $128, %%rsp; pushf; xorl %0, (%%rsp); popf; add $128, %%rsp" : : "i"(TRAP_FLAG) : "memory", "cc");
}

NOINLINE u64 traced(u64 sum, int rare) {
    frame = (u64)__builtin_frame_address(0);
    flip_trap_flag();
    stepping = 1;
    for (u64 i = 0; i < 24; i++) sum = work(sum, i, rare);
    stepping = 0;
    flip_trap_flag();
    return sum;
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    signal(SIGTRAP, on_step);
    for (u64 i = 0; i < rounds; i++) sum = work(sum, i, 0);
    sum = traced(sum, rare);
    CHECK(steps > 500);
    return sum;
}

MAIN(run)
