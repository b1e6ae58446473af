#include <stdio.h>
#include <string.h>

__asm__(".pushsection .text\n.fill 17 << 20, 1, 0xcc\nfiller_end: .byte 0xcc\n.popsection");
extern const char filler_end[] __attribute__((visibility("hidden")));

static int is_advised(void) {
    FILE *maps = fopen("/proc/self/smaps", "r");
    char line[4096];
    unsigned long start, end, address = (unsigned long)filler_end;
    for (int is_ours = 0; fgets(line, sizeof line, maps);) {
        if (sscanf(line, "%lx-%lx ", &start, &end) == 2) is_ours = start <= address && address < end;
        if (is_ours && !strncmp(line, "VmFlags:", 8)) return !!strstr(line, " hg");
    }
    return -1;
}
