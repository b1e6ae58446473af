/* A function that finds its own frame in a backtrace by the address at which it starts. */
//# stays: capture
//# moves: run
#include "check.h"
#include <unwind.h>

struct search { void *start; int depth, found; };

static _Unwind_Reason_Code visit(struct _Unwind_Context *frame, void *argument) {
    struct search *search = argument;
    search->depth++;
    if ((void *)_Unwind_GetRegionStart(frame) == search->start) search->found = search->depth;
    return _URC_NO_REASON;
}

static NOINLINE int depth_of(void *start) {
    struct search search = {start};
    _Unwind_Backtrace(visit, &search);
    return search.found;
}

NOINLINE int capture(void) { return depth_of(capture) + 1; }

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds / 200; i++) sum = sum * 31 + capture();
    return sum;
}

MAIN(run)
