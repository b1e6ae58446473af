// Prints the names that the C library finds for its own frames, from new code and from old.
//# flags: -rdynamic
#include <dlfcn.h>
#include <execinfo.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#define SEPARATE __attribute__((noinline))

volatile int sink;

namespace shapes {
SEPARATE void report() {
    void *frames[16];
    int count = backtrace(frames, 16);
    char **lines = backtrace_symbols(frames, count);
    for (int index = 0; index < count; index++) {
        const char *name = std::strchr(lines[index], '(') + 1;
        std::printf("%.*s\n", static_cast<int>(std::strcspn(name, "+)")), name);
    }
    std::free(lines);
}

struct Square {
    int side;
    virtual int area(bool is_rare);
};

SEPARATE int Square::area(bool is_rare) {
    int result = side * side;
    sink = result; // AREA
    if (side == 2) report();
    if (is_rare) report();
    sink = result;
    return result;
}

template <typename Work> SEPARATE int repeat(int count, Work work) {
    int sum = 0;
    for (int index = 0; index < count; index++) sum += work(index);
    return sum;
}
}

extern "C" SEPARATE int survey(int rare_side) {
    int sum = shapes::repeat(100, [rare_side](int side) {
        shapes::Square square;
        square.side = side;
        return square.area(side == rare_side);
    });
    sink = sum;
    return sum;
}

int main(int argc, char **) {
    void *volatile own = reinterpret_cast<void *>(survey);
    std::printf("%d\n", survey(argc > 1 ? 5 : -1));
    std::printf("found %d\n", dlsym(RTLD_DEFAULT, "survey") == own);
}
