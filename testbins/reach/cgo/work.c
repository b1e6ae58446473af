#include "_cgo_export.h"

__attribute__((noinline)) static unsigned step(unsigned x) { return x % 7 ? x * 3 + 1 : x / 7; }

unsigned work(unsigned rounds, int rare) {
    unsigned sum = 0;
    for (unsigned i = 0; i < rounds; i++) {
        if (rare && i % 1000 == 0) visit(i);
        sum += step(i ^ sum);
    }
    return sum;
}
