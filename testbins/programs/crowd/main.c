/* Has many threads or processes work, and prints how many rounds they have done in each binary.
   Usage: prog ROUNDS STEP... */
//# flags: -pthread
#define COUNTED in_prog
#include "work.h"
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static u64 rounds, passes;
static pthread_barrier_t gate;

#ifdef LIBRARIES
void linked_work(u64, void (*)(void));
static void (*plugin_work)(u64, void (*)(void));
static void *plugin;

static void load(void) {
    CHECK(plugin = dlopen("libplugin.so", RTLD_NOW));
    plugin_work = dlsym(plugin, "plugin_work");
}

static void visit(void) { linked_work(0, 0), plugin_work(0, 0); }
static void pass(void) { work(rounds, visit), linked_work(rounds, visit), plugin_work(rounds, visit); }
#else
static void pass(void) { work(rounds, 0); }
#endif

static void *alone(void *unused) { return pass(), unused; }

static void *together(void *unused) {
    pthread_barrier_wait(&gate);
    pass();
    pthread_barrier_wait(&gate);
    return unused;
}

static void threads_at_once(int size) {
    pthread_t team[size];
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 1 << 17);
    pthread_barrier_init(&gate, 0, size);
    for (int i = 0; i < size; i++) CHECK(!pthread_create(&team[i], &small, together, 0));
    for (int i = 0; i < size; i++) CHECK(!pthread_join(team[i], 0));
    passes += size;
}

/* Two at a time. If `stride` is not 0, no two have the same stack. */
static void threads_in_turn(u64 size, u64 stride) {
    enum { STACK = 1 << 17 };
    char *room = mmap(0, size * stride + 2 * STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    for (u64 i = 0; i < size; i += 2) {
        pthread_t pair[2];
        for (int j = 0; j < 2; j++) {
            pthread_attr_t own;
            pthread_attr_init(&own);
            if (stride) CHECK(!pthread_attr_setstack(&own, room + i * stride + j * STACK, STACK));
            CHECK(!pthread_create(&pair[j], &own, alone, 0));
        }
        for (int j = 0; j < 2; j++) CHECK(!pthread_join(pair[j], 0));
    }
    passes += size;
}

static void wait_for_children(void) {
    int status;
    while (wait(&status) > 0) CHECK(status == 0);
}

/* Two at a time. */
static void forks(int size) {
    for (int i = 0; i < size; i++) {
        if (!fork()) pass(), _exit(0);
        if (i % 2) wait_for_children();
    }
    wait_for_children();
    passes += size;
}

#ifndef WITHOUT_FILTERS
#include <linux/filter.h>
#include <linux/seccomp.h>

/* Allows only what threads, children and the last line need. */
static void confine(void) {
#define ALLOW(name) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##name, 0, 1), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        ALLOW(clone), ALLOW(clone3), ALLOW(futex), ALLOW(set_robust_list), ALLOW(rseq), ALLOW(rt_sigprocmask),
        ALLOW(rt_sigaction), ALLOW(mprotect), ALLOW(munmap), ALLOW(madvise), ALLOW(brk), ALLOW(getrandom), ALLOW(wait4),
        ALLOW(write), ALLOW(exit), ALLOW(exit_group),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_mmap, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[3])),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, MAP_ANONYMOUS, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    CHECK(!setrlimit(RLIMIT_FSIZE, &(struct rlimit){0, 0}));
    CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter));
}
#endif

static pthread_mutex_t locks[3];

/* Counting begins between the locks, in the libraries at least. */
static void *die_with_locks(void *unused) {
    pthread_mutex_lock(&locks[0]), pthread_mutex_lock(&locks[1]);
    pass();
    pthread_mutex_lock(&locks[2]), pthread_mutex_unlock(&locks[1]);
    return unused;
}

static void robust_mutexes(void) {
    pthread_t thread;
    pthread_mutexattr_t robust;
    pthread_mutexattr_init(&robust);
    pthread_mutexattr_setrobust(&robust, PTHREAD_MUTEX_ROBUST);
    for (int i = 0; i < 3; i++) pthread_mutex_init(&locks[i], &robust);
    CHECK(!pthread_create(&thread, 0, die_with_locks, 0) && !pthread_join(thread, 0));
    for (int i = 0; i < 3; i++) CHECK(pthread_mutex_trylock(&locks[i]) == (i == 1 ? 0 : EOWNERDEAD));
    passes++;
}

static sigjmp_buf recovery;
static volatile char *volatile beyond_the_end;

static void recover(int number, siginfo_t *info, void *context) {
    CHECK(info->si_addr == beyond_the_end);
    siglongjmp(recovery, 1);
}

static void handle_bus_errors(void) {
    struct sigaction own = {.sa_sigaction = recover, .sa_flags = SA_SIGINFO}, old;
    CHECK(!sigaction(SIGBUS, &own, &old) && old.sa_handler == SIG_DFL);
    CHECK(!sigaction(SIGBUS, 0, &old) && old.sa_sigaction == recover);
}

/* As a library does before `exec`. */
static void reset_in_child(void) {
    if (!vfork()) signal(SIGBUS, SIG_DFL), _exit(0);
    wait_for_children();
}

static void make_bus_error(void) {
    beyond_the_end = mmap(0, 4096, PROT_READ, MAP_SHARED, fileno(tmpfile()), 0);
    if (!sigsetjmp(recovery, 1)) CHECK(*beyond_the_end && 0);
}

/* Leaves SIGBUS blocked or not, and all other signals too, as servers do before they start their workers. */
static void block(int bus_errors, int others) {
    sigset_t set, seen;
    others ? sigfillset(&set) : sigemptyset(&set);
    (bus_errors ? sigaddset : sigdelset)(&set, SIGBUS);
    CHECK(!pthread_sigmask(SIG_SETMASK, &set, 0));
    for (int i = 0; i < 2; i++) {
        CHECK(!pthread_sigmask(SIG_BLOCK, 0, &seen));
        for (int number = 1; number < 32; number++)
            CHECK(number == SIGKILL || number == SIGSTOP || sigismember(&seen, number) == sigismember(&set, number));
    }
}

static void wait_for_blocked_bus_errors(void) {
    sigset_t set;
    for (int way = 0; way < 4; way++) {
        block(1, way / 2);
        CHECK(!(way % 2 ? kill(getpid(), SIGBUS) : syscall(SYS_tkill, syscall(SYS_gettid), SIGBUS)));
        CHECK(!sigpending(&set) && sigismember(&set, SIGBUS) && sigwaitinfo(&set, 0) == SIGBUS);
    }
}

int main(int argc, char **argv) {
    static char buffer[BUFSIZ];
    setvbuf(stdout, buffer, _IOFBF, sizeof buffer);
    rounds = atol(argv[1]);
#ifdef LIBRARIES
    load();
#endif
    for (char **step = argv + 2; *step; step++) {
        char *value = strchr(*step, '=');
        int size = value ? atoi(value + 1) : 0;
#define IS(name) !strncmp(*step, name, strlen(name))
        if (IS("work")) pass(), passes++;
        if (IS("at-once")) threads_at_once(size);
        if (IS("in-turn")) threads_in_turn(size, 0);
        if (IS("wandering")) threads_in_turn(size, 4096);
        if (IS("forks")) forks(size);
        if (IS("robust")) robust_mutexes();
        if (IS("truncate")) CHECK(!truncate(value + 1, 0));
        if (IS("handle")) handle_bus_errors();
        if (IS("block")) block(1, size);
        if (IS("let-through")) block(0, 1);
        if (IS("pending")) wait_for_blocked_bus_errors();
        if (IS("vfork")) reset_in_child();
        if (IS("fault")) make_bus_error();
        if (IS("raise")) raise(SIGBUS);
        if (IS("kill")) raise(SIGKILL);
#ifndef WITHOUT_FILTERS
        if (IS("confine")) confine();
#endif
#ifdef OWN_SEGMENT
        if (IS("segment")) CHECK(!syscall(SYS_arch_prctl, 0x1001, 1ul << 46));
#endif
#ifdef LIBRARIES
        if (IS("unload")) dlclose(plugin);
        if (IS("reload"))
            for (int i = 0; i < size; i++) dlclose(plugin), load(), pass(), passes++;
#endif
    }
    printf("%lu\n", passes * rounds);
}
