/* Loads a library whose relocations are all relative and in Android's packed form, and calls its entry point. */
#include "check.h"
#include <elf.h>
#include <sys/mman.h>

static unsigned char *stream;

static long next(void) {
    long value = 0, shift = 0;
    do value |= (*stream & 127L) << shift, shift += 7;
    while (*stream++ & 128);
    return shift < 64 && stream[-1] & 64 ? value - (1L << shift) : value;
}

int main(int argc, char **argv) {
    static char file[1 << 20];
    CHECK(fread(file, 1, sizeof file, fopen(argv[1], "rb")) < sizeof file);
    char *base = mmap(0, sizeof file, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    Elf64_Ehdr *header = (void *)file;
    Elf64_Dyn *tag = 0;
    for (int i = 0; i < header->e_phnum; i++) {
        Elf64_Phdr *segment = (Elf64_Phdr *)(file + header->e_phoff) + i;
        if (segment->p_type == PT_LOAD) memcpy(base + segment->p_vaddr, file + segment->p_offset, segment->p_filesz);
        if (segment->p_type == PT_DYNAMIC) tag = (void *)(base + segment->p_vaddr);
    }
    while (tag->d_tag != DT_LOOS + 4) CHECK(tag++->d_tag);
    stream = (unsigned char *)base + tag->d_un.d_ptr;
    CHECK(!memcmp(stream, "APS2", 4));
    stream += 4;
    for (long left = next(), place = next(), addend = 0; left;) {
        long size = next(), flags = next(), stride = flags & 2 ? next() : 0;
        CHECK((flags & 13) == 9 && next() == R_X86_64_RELATIVE);
        for (left -= size; size--;) {
            place += flags & 2 ? stride : next();
            *(char **)(base + place) = base + (addend += next());
        }
    }
    printf("%u\n", ((unsigned (*)(unsigned))(base + header->e_entry))(1000));
}
