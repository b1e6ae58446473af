/* C++ coroutines: resume functions that are reached through pointers in a frame, and dispatch on a saved state. */
//# flags: -std=c++20
#include "check.h"
#include <coroutine>

struct Numbers {
    struct promise_type {
        u64 value;
        Numbers get_return_object() { return {std::coroutine_handle<promise_type>::from_promise(*this)}; }
        std::suspend_always initial_suspend() { return {}; }
        std::suspend_always final_suspend() noexcept { return {}; }
        std::suspend_always yield_value(u64 next) { value = next; return {}; }
        void unhandled_exception() { value = 999; }
        void return_void() {}
    };
    std::coroutine_handle<promise_type> handle;
};

NOINLINE Numbers numbers(u64 x, int rare) {
    co_yield x + 1;
    co_yield x * 3;
    if (rare) co_yield ~x;
    co_yield x >> 2;
    if (rare && x & 1) throw x;
    co_yield x ^ 77;
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) {
        auto handle = numbers(i, rare).handle;
        while (!handle.done()) {
            handle.resume();
            sum = sum * 31 + handle.promise().value;
        }
        handle.destroy();
    }
    return sum;
}

MAIN(run)
