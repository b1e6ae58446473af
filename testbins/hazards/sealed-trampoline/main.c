/* Copies a template into fresh memory and seals it, as CPython does for perf. That patches no function. */
//# moves: evaluate
//# needs dynamic: in a static program only names would show the calls
#include "check.h"
#include "patch.h"

NOINLINE u64 evaluate(u64 x) { return x * 29 + x / 7; }
static u64 (*volatile evaluator)(u64);

NOINLINE void *trampoline(void) {
    char *page = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    (memcpy)(page, ADD_SEVEN);
    __builtin___clear_cache(page, page + 8);
    CHECK(!mprotect(page, 4096, PROT_READ | PROT_EXEC));
    return page;
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    evaluator = rare ? trampoline() : evaluate;
    for (u64 i = 0; i < rounds; i++) sum = evaluator(sum + i);
    return sum;
}

MAIN(run)
