/* Functions that notice when they run outside the linker's text, among many that do not care.
   The argument says what they do then. */
#include "check.h"
#include <link.h>
#include <signal.h>
#include <sys/auxv.h>
#include <unistd.h>

/* New code lies above all data. */
extern char edata[];
static const char *reaction = "nothing";
static int moved_together;

static NOINLINE int is_caller_moved(void) { return (char *)__builtin_return_address(0) > edata; }
static int (*volatile ask)(void) = is_caller_moved;

static NOINLINE u64 react(u64 value) {
    if (!strcmp(reaction, "exit")) exit(3);
    if (!strcmp(reaction, "crash")) raise(SIGSEGV);
    while (!strcmp(reaction, "hang")) pause();
    while (!strcmp(reaction, "babble")) puts("more and more and more and more and more and more and more");
    return value + !strcmp(reaction, "print");
}

#define INNOCENT(n) NOINLINE u64 innocent##n(u64 value) { return value % n ? value * 31 + n : value >> 1; }
#define FOR_EACH(do) do(3) do(5) do(7) do(11) do(13) do(17)
#define CALL(n) sum = innocent##n(sum);

FOR_EACH(INNOCENT)

/* Only the loader should read its slot. */
__attribute__((constructor)) static void initialize(void) { moved_together = getpid() == 0; }

static int has_moved_initializer(void) {
    char **slots = 0;
    u64 size = 0, base = getauxval(AT_PHDR) - sizeof(ElfW(Ehdr)), moved = 0;
    for (ElfW(Dyn) *tag = _DYNAMIC; tag->d_tag; tag++) {
        if (tag->d_tag == DT_INIT_ARRAY) slots = (char **)(base + tag->d_un.d_ptr);
        if (tag->d_tag == DT_INIT_ARRAYSZ) size = tag->d_un.d_val;
    }
    for (u64 index = 0; index < size / sizeof *slots; index++) moved |= slots[index] > edata;
    return moved;
}

NOINLINE u64 touchy(u64 value) { return (ask() ? react(value) : value) * 3; }
NOINLINE u64 fussy(u64 value) { return (ask() ? react(value) : value) * 5; }
NOINLINE void left_half(void) { moved_together = ask(); }
NOINLINE void right_half(void) { moved_together &= ask(); }

int main(int argc, char **argv) {
    const char *victims = argc > 2 ? argv[2] : "one";
    u64 sum = 1;
    if (argc > 1) reaction = argv[1];
    for (int round = 0; round < 1000; round++) {
        FOR_EACH(CALL)
        if (!strcmp(victims, "one") || !strcmp(victims, "two")) sum = touchy(sum);
        if (!strcmp(victims, "two")) sum = fussy(sum);
        left_half();
        if (round % 10 == 0) right_half();
        if (round % 10 == 0 && moved_together && !strcmp(victims, "pair")) sum = react(sum);
    }
    if (!strcmp(victims, "address") && has_moved_initializer()) sum = react(sum);
    printf("%016lx\n", sum);
}
