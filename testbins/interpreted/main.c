/* What the interpreter is compared on: single instructions with awkward operands, and then ordinary library code.
   Between `begin` and `end` there is no system call. */
#define _GNU_SOURCE
#include <elf.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { ROUNDS = 8, WORDS = 12000, TEXT = 300 };

/* Each takes its operands from the words at `next`, and returns where the next round goes on. */
uint64_t *forms(uint64_t *next), *wide_forms(uint64_t *next);

/* From standard input. */
static uint64_t operands[WORDS];
static char text[TEXT + 64], copy[TEXT + 64];
static __thread uint64_t sum;

static void prepare(void) {
    if (read(0, operands, sizeof operands) != sizeof operands) abort();
    for (int i = 0; i < TEXT; i++) text[i] = 'a' + i * i % 23;
    free(malloc(1000));
}

static int compare(const void *a, const void *b) { return (*(int *)a > *(int *)b) - (*(int *)a < *(int *)b); }

static void use_library(void) {
    for (int size = 1; size < TEXT; size += 1 + size / 2) {
        char *own = malloc(size + 1);
        memset(own, '-', size + 1);
        memcpy(own, text + size % 7, size);
        own[size] = 0;
        memmove(copy + 3, own, size + 1);
        sum += strlen(own) + strcmp(own, text) + memcmp(own, copy + 3, size) + strncmp(own, copy + 3, size);
        sum += !strchr(own, 'q') + !strrchr(own, 'b') + !memchr(own, 'z', size);
        free(own);
    }
    snprintf(copy, TEXT, "%d %s %lx %.3f", -1234, "word", sum, sum / 7.0);
    sum += strtol(copy, 0, 10);
    qsort(operands, 24, sizeof(int), compare);
}

#ifdef __x86_64__
size_t __strlen_evex(const char *);
char *__strchr_evex(const char *, int), *__strrchr_evex(const char *, int), *__memchr_evex(const char *, int, size_t);
int __strcmp_evex(const char *, const char *), __memcmp_evex_movbe(const char *, const char *, size_t);
void __memmove_evex_unaligned_erms(char *, const char *, size_t), __memset_evex_unaligned_erms(char *, int, size_t);
void __memmove_avx512_unaligned_erms(char *, const char *, size_t), __memset_avx512_unaligned_erms(char *, int, size_t);

/* Only ever interpreted. */
static void check_wide_functions(void) {
    long wrong = 0;
    for (int size = 1; size < TEXT; size += 1 + size / 3) {
        (size & 1 ? __memset_evex_unaligned_erms : __memset_avx512_unaligned_erms)(copy, '-', size + 2);
        wrong += copy[0] != '-' || copy[size + 1] != '-' || copy[size + 2];
        (size & 1 ? __memmove_evex_unaligned_erms : __memmove_avx512_unaligned_erms)(copy, text, size);
        wrong += __memcmp_evex_movbe(copy, text, size) != 0 || __memcmp_evex_movbe(copy, text, size + 1) >= 0;
        wrong += __strlen_evex(copy) != size + 2 || __strcmp_evex(copy, text) != '-' - text[size];
        wrong += __strchr_evex(copy, '-') != copy + size || __strrchr_evex(copy, '-') != copy + size + 1;
        wrong += __memchr_evex(copy, '-', size) || __memchr_evex(copy, '-', TEXT) != copy + size;
    }
    asm volatile("int3" : : "a"(wrong), "d"(0x600d));
}

static inline void begin(void) {
    void *list;
    size_t size;
    syscall(SYS_get_robust_list, 0, &list, &size);
    asm volatile("int3" : : "D"(check_wide_functions), "S"(list) : "memory");
}

static inline void end(void) { asm volatile("syscall" : : "a"(SYS_exit_group), "D"(0) : "memory"); }
#else
/* Prints three addresses, the start and size of three stretches of memory, and those, all in one system call. */
static inline __attribute__((always_inline)) void begin(void) {
    extern char begun[];
    const Elf64_Phdr *load = (void *)getauxval(AT_PHDR);
    static uint64_t head[9];
    static struct iovec parts[4] = {{head, sizeof head}};
    uint64_t stack = (uint64_t)__builtin_frame_address(0), code = load[0].p_vaddr, heap = (uint64_t)sbrk(0);
    uint64_t ends[] = {code, code + load[0].p_memsz, load[1].p_vaddr, heap, stack - 0x8000, stack + 64};
    /* The emulator has no robust lists. This is where glibc would keep one. */
    head[0] = (uint64_t)begun, head[1] = pthread_self() + 0xe0, head[2] = (uint64_t)__builtin_thread_pointer();
    for (int i = 0; i < 3; i++) {
        head[3 + 2 * i] = ends[2 * i] & -4096;
        head[4 + 2 * i] = (ends[2 * i + 1] + 4095 & -4096) - head[3 + 2 * i];
        parts[i + 1] = (struct iovec){(void *)head[3 + 2 * i], head[4 + 2 * i]};
    }
    asm volatile("mov x0, 1; mov x1, %0; mov x2, 4; mov x8, %1; svc 0\n.globl begun\nbegun:"
                 : : "r"(parts), "i"(SYS_writev) : "x0", "x1", "x2", "x8", "memory");
}

static inline void end(void) { asm volatile("mov x0, 0; mov x8, %0; svc 0" : : "i"(SYS_exit_group) : "memory"); }
#endif

int main(void) {
    prepare();
    begin();
    uint64_t *next = operands + 16;
    for (int round = 0; round < ROUNDS; round++) next = forms(next);
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
        for (int round = 0; round < ROUNDS; round++) next = wide_forms(operands + 100 * round + 16);
#endif
    use_library();
    end();
}
