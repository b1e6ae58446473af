/* Code that runs before main and after it, in a fixed order, and is given the program's arguments. */
//# libs: -rdynamic -learly
#include "check.h"

u64 library_value(u64);
static u64 trail;

NOINLINE void note(u64 x) {
    for (int i = 0; i < 1000; i++) trail = trail * 31 + x;
    printf("%016lx\n", trail);
}

static void earliest(int argc, char **argv) { note(argc + !argv[argc]); }
__attribute__((section(".preinit_array"), used)) static void (*const preinit)(int, char **) = earliest;
__attribute__((constructor)) static void before(int argc, char **argv) { note(strlen(argv[argc - 1]) > 0); }
__attribute__((destructor)) static void after(void) { note(8); }
static void leaving(void) { note(7); }

int main(void) {
    atexit(leaving);
    note(library_value(5));
}
