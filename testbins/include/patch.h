/* For programs that change their own code. */
#include <sys/mman.h>

static void patch(void *address, const void *bytes, size_t size) {
    u64 page = (u64)address & -4096ul, length = (u64)address + size - page;
    CHECK(!mprotect((void *)page, length, PROT_READ | PROT_WRITE | PROT_EXEC));
    memcpy(address, bytes, size);
}
