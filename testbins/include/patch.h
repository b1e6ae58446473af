/* For programs that change their own code. */
#include <sys/mman.h>

/* The code of `return x + 7`, and a breakpoint. */
#ifdef __aarch64__
#define ADD_SEVEN "\x00\x1c\x00\x91\xc0\x03\x5f\xd6", 8
#define BREAKPOINT "\x00\x00\x20\xd4", 4
#else
#define ADD_SEVEN "\x48\x8d\x47\x07\xc3", 5
#define BREAKPOINT "\xcc", 1
#endif

static void patch(void *address, const void *bytes, size_t size) {
    u64 page = (u64)address & -4096ul, length = (u64)address + size - page;
    CHECK(!mprotect((void *)page, length, PROT_READ | PROT_WRITE | PROT_EXEC));
    memcpy(address, bytes, size);
    __builtin___clear_cache((char *)address, (char *)address + size);
}
