// Calls that relayout inlines from another unit. Training passes no argument. The tests find lines by the words in
// capitals.
#include "parts/meter.h"

#include <cstdio>

volatile int sink;

__attribute__((noinline)) int drive(tools::Meter &meter, int rounds) {
    int sum = 0;
    for (int round = 0; round < rounds; round++) {
        sink = round;
        sum += meter.read(round * 3 + 5);
        sink = sum;
        sum += plain(sum + 2);
    }
    return sum;
}

int main(int argc, char **) {
    tools::Meter meter = {argc + 6};
    std::printf("%d\n", drive(meter, argc > 1 ? 3 : 5000));
    std::printf("%d\n", meter.read(1));
}
