/* What every test program needs. */
#pragma once
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef unsigned long u64;

/* Keeps a function apart and under its own name. */
#ifdef __clang__
#define NOINLINE __attribute__((noinline))
#else
#define NOINLINE __attribute__((noinline, noclone))
#endif

#define CHECK(c) do { if (!(c)) { printf("FAIL line %d\n", __LINE__); exit(1); } } while (0)

/* Whether to take the paths that training does not. */
#define FULL (argc > 1 && !strcmp(argv[1], "full"))

/* The main function of a program whose work is `u64 run(u64 sum, int rare, u64 rounds)`. */
#define MAIN(run) \
    int main(int argc, char **argv) { \
        u64 sum = run(1, 0, 20000); \
        if (FULL) sum = run(sum, 1, 1000); \
        printf("%016lx\n", sum); \
    }
