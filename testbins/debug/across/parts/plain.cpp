#include "meter.h"

__attribute__((noinline)) int plain(int value) {
    sink = value; // PLAIN
    return (value ^ sink) + value % 7;
}
