/* Exits inside a call, so that the next call of the same block is never made. */
#include <stdio.h>
#include <stdlib.h>

volatile int is_done = 1;

__attribute__((noipa)) void finish(void) {
    if (is_done) exit(0);
}

__attribute__((noipa)) void go_on(void) { puts("not done"); }

int main(void) {
    finish();
    go_on();
    return 0;
}
