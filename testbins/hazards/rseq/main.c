/* Faults inside a restartable sequence, which must then abort rather than fault again. */
//# stays: critical_load
#include "check.h"
#include <signal.h>
#include <sys/rseq.h>

u64 critical_load(void *, const u64 *);
static volatile int faults;
static void on_fault(int number) { CHECK(++faults == 1); }

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    void *area = (char *)__builtin_thread_pointer() + __rseq_offset;
    for (u64 i = 0; i < rounds; i++) {
        u64 value;
        while (!(value = critical_load(area, &i))) {}
        sum = sum * 31 + value;
    }
    signal(SIGSEGV, on_fault);
    /* The size is zero where the kernel has no such sequences. */
    if (rare && __rseq_size) CHECK(!critical_load(area, 0));
    return sum;
}

MAIN(run)
