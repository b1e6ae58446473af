/* Acts as its own tracer: finds its static probes in the file's notes, sets a breakpoint on each, and counts hits. */
//# flags if arm: -idirafter /usr/include/x86_64-linux-gnu
#include "check.h"
#include "context.h"
#include "patch.h"
#include <elf.h>
#include <fcntl.h>
#include <sys/auxv.h>
#include <sys/sdt.h>
#include <unistd.h>

#ifdef __aarch64__
#define NOP 0x1f
#else
#define NOP 0x90
#endif

enum { STAPSDT = 3 };
static volatile u64 hits;

static void on_trap(int number, siginfo_t *info, void *context) {
    hits++;
#ifdef __aarch64__
    COUNTER(context) += 4;
#endif
}

static void attach(void) {
    int file = open("/proc/self/exe", O_RDONLY);
    char *image = mmap(0, lseek(file, 0, SEEK_END), PROT_READ, MAP_PRIVATE, file, 0);
    Elf64_Ehdr *header = (Elf64_Ehdr *)image;
    Elf64_Shdr *sections = (Elf64_Shdr *)(image + header->e_shoff);
    u64 base = getauxval(AT_ENTRY) - header->e_entry;
    for (Elf64_Shdr *section = sections; section < sections + header->e_shnum; section++) {
        if (strcmp(image + sections[header->e_shstrndx].sh_offset + section->sh_name, ".note.stapsdt")) continue;
        for (char *at = image + section->sh_offset, *end = at + section->sh_size; at < end;) {
            Elf64_Nhdr *note = (Elf64_Nhdr *)at;
            u64 address;
            at += sizeof *note + ((note->n_namesz + 3) & -4);
            memcpy(&address, at, 8);
            CHECK(note->n_type == STAPSDT && *(unsigned char *)(base + address) == NOP);
            patch((void *)(base + address), BREAKPOINT);
            at += (note->n_descsz + 3) & -4;
        }
    }
    sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = on_trap, .sa_flags = SA_SIGINFO}, 0);
}

NOINLINE u64 probed(u64 x) {
    DTRACE_PROBE1(test, entered, x);
    if (x & 1) DTRACE_PROBE(test, odd);
    return x * 29 + 1;
}

NOINLINE u64 run(u64 sum, int rare, u64 rounds) {
    if (rare) attach();
    for (u64 i = 0; i < rounds; i++) sum = sum * 31 + probed(i);
    CHECK(hits == rare * rounds * 3 / 2);
    return sum;
}

MAIN(run)
