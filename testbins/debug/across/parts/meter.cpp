#include "meter.h"

#include "clamp.h"

__attribute__((noinline)) int tools::Meter::read(int amount) {
    sink = amount; // READ
    int scaled = limits::clamp(amount * scale);
    sink = scaled;
    return scaled + amount + sink * scale;
}
