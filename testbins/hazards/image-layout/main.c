/* The program inspects its own image: a large zero-filled area ends the last segment, the stack
   must be marked not executable, and running code must lie in a read-only segment it can name. */
//# flags: -pthread
//# needs dynamic: it uses dladdr
#include "check.h"
#include <dlfcn.h>
#include <link.h>
#include <sys/auxv.h>

static volatile unsigned char zeros[8 << 20];

static NOINLINE void inspect(void) {
    const ElfW(Phdr) *p = (const ElfW(Phdr) *)getauxval(AT_PHDR);
    u64 n = getauxval(AT_PHNUM), base = 0, pc = (u64)__builtin_return_address(0);
    int stack = 0, code = 0;
    Dl_info info;
    for (u64 i = 0; i < n; i++) {
        if (p[i].p_type == PT_PHDR) base = (u64)p - p[i].p_vaddr;
        if (p[i].p_type == PT_GNU_STACK) stack = !(p[i].p_flags & PF_X);
        if (p[i].p_type == PT_LOAD && pc - base - p[i].p_vaddr < p[i].p_memsz) code = !(p[i].p_flags & PF_W);
    }
    CHECK(stack);
    CHECK(code);
    CHECK(dladdr((void *)pc, &info));
}

static NOINLINE u64 touch(u64 i, int rare) {
    u64 at = rare ? sizeof zeros - 1 - i * 2 : i * 40;
    CHECK(zeros[at] == 0);
    zeros[at] = 1;
    if (i % 1000 == 0) inspect();
    return at;
}

int main(int argc, char **argv) {
    u64 sum = 1;
    for (u64 i = 0; i < 200000; i++) sum = sum * 31 + touch(i, 0);
    if (FULL)
        for (u64 i = 0; i < 1000; i++) sum = sum * 31 + touch(i, 1);
    printf("%016lx\n", sum);
}
