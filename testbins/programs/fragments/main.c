/* Calls functions whose fragments can be told apart by each of the rules that find a fragment's parent. */
#include "check.h"

typedef u64 Op(u64, int);
Op work, cold, numbered, warm, part, pads, real_parent, caller;
extern Op *work_one, *work_two;

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) {
        sum = work_two(work_one(work(sum, rare), rare), rare);
        sum = pads(part(warm(numbered(cold(sum, rare), rare), rare), rare), rare);
        sum = caller(real_parent(sum, rare), rare);
    }
    return sum;
}

MAIN(run)
