/* Uses the linker's symbols for the bounds of the image: a function's address lies before `etext`, the heap lies after
   `end`, and `__ehdr_start` leads to program headers that describe the running code. */
//# skip if pie+static: the kernel puts the heap of a static PIE elsewhere
#include "check.h"
#include <link.h>
#include <unistd.h>

extern char __executable_start[], etext[], end[];
extern const ElfW(Ehdr) __ehdr_start;

/* Keeps `hot` away from the start files, next to which no address moves anyway. */
NOINLINE u64 neighbour(u64 x) { return x ^ x >> 5; }
NOINLINE u64 hot(u64 x) { return x * 29 + x / 7; }
static u64 (*volatile op)(u64) = hot;

NOINLINE int headers_cover_caller(void) {
    const ElfW(Phdr) *headers = (const ElfW(Phdr) *)((char *)&__ehdr_start + __ehdr_start.e_phoff);
    u64 base = __ehdr_start.e_type == ET_DYN ? (u64)&__ehdr_start : 0, pc = (u64)__builtin_return_address(0);
    for (int i = 0; i < __ehdr_start.e_phnum; i++)
        if (headers[i].p_type == PT_LOAD && pc - base - headers[i].p_vaddr < headers[i].p_memsz) return 1;
    return 0;
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum = op(sum + i);
    CHECK(headers_cover_caller());
    if (rare) {
        CHECK(__executable_start <= (char *)op && (char *)op < etext);
        char *heap = sbrk(1 << 24);
        CHECK(heap != (char *)-1 && heap >= end);
        memset(heap, 1, 1 << 16);
    }
    return sum + (end - etext);
}

MAIN(run)
