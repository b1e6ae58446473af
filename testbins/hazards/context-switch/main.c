/* Coroutines on small stacks of their own, through ucontext and through a switch written in assembly. */
//# moves: producer fiber
#include "check.h"
#include <ucontext.h>

void switch_stack(void **from, void *to);
static ucontext_t main_context, producer_context;
static void *main_stack, *fiber_stack;
static u64 value, mode;

static void producer(void) {
    for (u64 i = 0;; i++) {
        value = mode && i & 1 ? value / 3 : value * 29 + i;
        swapcontext(&producer_context, &main_context);
    }
}

static void fiber(void) {
    for (u64 i = 0;; i++) {
        value = mode && i & 2 ? ~value : value + (value >> 7) + i;
        switch_stack(&fiber_stack, main_stack);
    }
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    static __attribute__((aligned(16))) void *stacks[2][1024];
    getcontext(&producer_context);
    producer_context.uc_stack = (stack_t){.ss_sp = stacks[0], .ss_size = sizeof stacks[0]};
    makecontext(&producer_context, producer, 0);
#ifdef __aarch64__
    stacks[1][1023] = (void *)fiber;
    fiber_stack = &stacks[1][1024 - 12];
#else
    stacks[1][1022] = (void *)fiber;
    fiber_stack = &stacks[1][1022 - 6];
#endif
    mode = rare;
    for (u64 i = 0; i < rounds; i++) {
        if (i % 16 == 0) swapcontext(&main_context, &producer_context);
        switch_stack(&main_stack, fiber_stack);
        sum = sum * 31 + value;
    }
    return sum;
}

MAIN(run)
