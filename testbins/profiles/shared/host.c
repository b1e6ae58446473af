/* Usage: host [MODULE ENTRY ROUNDS]... */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    for (int at = 1; at + 2 < argc; at += 3) {
        long (*entry)(long) = (long (*)(long))dlsym(dlopen(argv[at], RTLD_NOW), argv[at + 1]);
        printf("%ld\n", entry(atol(argv[at + 2])));
    }
}
