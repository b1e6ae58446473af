/* Throws and catches in a library, whose tables name their types through the GOT. */
#include "check.h"
#include <stdexcept>
#include <string>

u64 call_back(u64 (*callback)(u64), u64 i, int rare) {
    std::string held(20 + i % 5, 'x');
    try {
        if (i % 100 == 3) throw std::out_of_range(held);
        if (rare && i % 10 == 4) throw std::runtime_error(held);
        return callback(i) + held.size();
    } catch (const std::logic_error &error) {
        return strlen(error.what());
    }
}
