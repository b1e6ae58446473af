/* Something to spend time on, with branches that a better layout saves. */
#include <stdio.h>
#include <stdlib.h>

#define WORK(name, factor)                                                     \
    __attribute__((noipa)) unsigned long name(unsigned long rounds) {          \
        unsigned long sum = factor;                                            \
        for (unsigned long round = 0; round < rounds; round++) {               \
            if (__builtin_expect(round % 64 != 0, 0)) sum = sum * factor + 1;  \
            else sum = sum / 3 + round;                                        \
        }                                                                      \
        return sum;                                                            \
    }
