#include "work.h"

WORK(core_work, 31)

/* New code lies above all data, which `touchy` notices. */
static char data = 1;
static int is_caller_moved(void) { return (char *)__builtin_return_address(0) > &data; }
static int (*volatile ask)(void) = is_caller_moved;
unsigned long touchy(unsigned long x) {
    if (ask()) abort();
    return x + 1;
}
