/* Reads a note of its own by name. It lies right behind the program headers, where those would like to grow. */
//# moves: run
//# refused if arm+lld+protected,lld+static,mold+pie: no room
#include "check.h"
#include <elf.h>

struct note { Elf64_Nhdr header; char owner[4], text[16]; };
__attribute__((section(".note.version"), aligned(4), used)) const struct note stamp = {{4, 16, 1}, "ACM", "version 1.2.3"};

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    const char *volatile text = stamp.text + 8;
    for (u64 i = 0; i < rounds; i++) sum = sum * 31 + i;
    if (rare) puts(text - 8);
    return sum;
}

MAIN(run)
