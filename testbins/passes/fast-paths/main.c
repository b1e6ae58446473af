/* Callees whose usual path needs no frame, and whose other paths leave in every way there is: on into a part with a
   frame and arguments on the stack, by a tail call, and by an indirect tail call. */
#include "check.h"
#include <execinfo.h>

static volatile u64 notes;
static volatile int frames;
NOINLINE u64 note(u64 x) { return x * 7 + ++notes; }
u64 (*volatile hook)(u64) = note;

NOINLINE u64 accessor(const u64 *p) { return p[1] ^ p[0] >> 3; }

NOINLINE u64 early_return(u64 x, u64 b, u64 c, u64 d, u64 e, u64 f, u64 on_stack) {
    if (__builtin_expect(x % 64 != 0, 1)) return x + b;
    void *trace[16];
    frames = backtrace(trace, 16);
    return note(x + c + d + e + f) + on_stack;
}

NOINLINE u64 tail_call(u64 x) { return x & 12 ? x + 1 : note(x); }
NOINLINE u64 indirect_tail_call(u64 x) { return x & 6 ? x + 2 : hook(x); }

NOINLINE u64 inner(u64 x) { return x * 9 ^ x >> 5; }
NOINLINE u64 outer(u64 x) { return inner(x * 5 + 1); }

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) {
        u64 pair[2] = {sum, i}, x = rare ? i * 64 : i;
        sum = sum * 31 + accessor(pair) + early_return(x, 1, 2, i, 4, 5, sum) + tail_call(x) + indirect_tail_call(x);
        sum += outer(sum);
    }
    return sum + frames;
}

MAIN(run)
