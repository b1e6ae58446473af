/* Replaces a library function by writing to its slot in the GOT, as profilers and mocking tools do. It finds the slot
   through the dynamic section, whose tables a rewriter may have had to move. */
//# flags: -fno-builtin
//# needs dynamic: it hooks an import
#include "check.h"
#include "patch.h"
#include <link.h>

static long replacement(long x) { return x + 1000; }

static int hook(struct dl_phdr_info *program, size_t size, void *unused) {
    u64 tags[DT_NUM] = {0};
    for (ElfW(Dyn) *entry = _DYNAMIC; entry->d_tag; entry++)
        if (entry->d_tag < DT_NUM) tags[entry->d_tag] = entry->d_un.d_val;
    ElfW(Rela) *slots = (ElfW(Rela) *)tags[DT_JMPREL];
    for (u64 i = 0; i < tags[DT_PLTRELSZ] / sizeof *slots; i++) {
        ElfW(Sym) *symbol = (ElfW(Sym) *)tags[DT_SYMTAB] + ELF64_R_SYM(slots[i].r_info);
        void *target = (void *)replacement;
        if (!strcmp((char *)tags[DT_STRTAB] + symbol->st_name, "labs"))
            patch((void *)(program->dlpi_addr + slots[i].r_offset), &target, sizeof target);
    }
    return 1;
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    if (rare) dl_iterate_phdr(hook, 0);
    for (u64 i = 0; i < rounds; i++) {
        CHECK(labs(i) == i + rare * 1000);
        sum = sum * 31 + i;
    }
    return sum;
}

MAIN(run)
