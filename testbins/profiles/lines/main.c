/* Profiles name the lines of `pick` by their distance from its first. */
#include <stdlib.h>

volatile long sink;

__attribute__((noinline)) void hot(long value) { sink += value; }
__attribute__((noinline)) void cold(long value) { sink -= value; }
__attribute__((noinline)) void after(long value) { sink ^= value; }

__attribute__((noinline)) void pick(long value) {
    if (value % 1000) hot(value); else cold(value);
    after(value);
    sink++;
}

int main(int argc, char **argv) {
    for (long round = argc > 1 ? atol(argv[1]) : 0; round > 0; round--) pick(round);
}
