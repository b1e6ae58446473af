#include "check.h"

u64 hot(u64, u64);

int main(int argc, char **argv) { printf("%lx\n", hot(argc, 100000000)); }
