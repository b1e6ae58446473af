/* The program looks its return addresses up in its own table, so code that
   runs from another address, or in another order, is not recognised. */
//# stays: managed
#include "check.h"

int managed(int);
extern const int sites[2];

NOINLINE int site_number(void) {
    long at = (char *)__builtin_return_address(0) - (char *)managed;
    CHECK(at == sites[0] || at == sites[1]);
    return at == sites[0] ? 1 : 10;
}

int main(int argc, char **argv) {
    u64 sum = 1;
    for (int i = 0; i < 200000; i++) sum = sum * 31 + managed(0);
    if (FULL)
        for (int i = 0; i < 1000; i++) sum = sum * 31 + managed(1);
    printf("%016lx\n", sum);
}
