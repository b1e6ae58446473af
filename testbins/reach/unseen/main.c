/* With `full`, it spends about as long in a function that has an unwind entry. */
#include "check.h"

u64 hot(u64, u64);

NOINLINE u64 seen(u64 sum, u64 rounds) {
    while (rounds--) sum = rounds % 3 ? sum * 5 + rounds : sum / 3;
    return sum;
}

int main(int argc, char **argv) { printf("%lx\n", seen(hot(argc, 100000000), FULL ? 100000000 : 0)); }
