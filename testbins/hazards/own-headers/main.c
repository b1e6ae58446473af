/* Finds its program headers through `__ehdr_start`, as static C libraries do, and through them its code and notes. */
//# flags: -Wl,--build-id
//# moves: run
#include "check.h"
#include <link.h>
#include <sys/auxv.h>

extern const ElfW(Ehdr) __ehdr_start;

static int find_base(struct dl_phdr_info *info, size_t size, void *base) {
    *(u64 *)base = info->dlpi_addr;
    return 1;
}

static NOINLINE u64 inspect(void) {
    const ElfW(Phdr) *headers = (const void *)((u64)&__ehdr_start + __ehdr_start.e_phoff);
    u64 base, counter = (u64)__builtin_return_address(0), found = 0;
    dl_iterate_phdr(find_base, &base);
    CHECK(!memcmp(__ehdr_start.e_ident, ELFMAG, SELFMAG));
    CHECK((u64)headers == getauxval(AT_PHDR) && __ehdr_start.e_phnum == getauxval(AT_PHNUM));
    for (const ElfW(Phdr) *header = headers; header < headers + __ehdr_start.e_phnum; header++) {
        u64 start = base + header->p_vaddr, end = start + header->p_memsz;
        if (header->p_type == PT_LOAD && start <= counter && counter < end) found += header->p_flags & PF_X;
        while (header->p_type == PT_NOTE && start < end) {
            const ElfW(Nhdr) *note = (const void *)start;
            CHECK(header->p_offset + header->p_filesz <= 4096);
            found += 16 * (note->n_type + 256 * note->n_descsz);
            start += sizeof *note + (note->n_namesz + 3 & -4) + (note->n_descsz + 3 & -4);
        }
    }
    return found;
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) sum = sum * 31 + i;
    return sum + inspect();
}

MAIN(run)
