/* Spends its time in the allocator and in `printf`. With `full` it does so in threads that get cancelled, and in a child. */
//# flags: -pthread -fno-builtin
#include "check.h"
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

static u64 churn(u64 sum, int rounds) {
    char *kept[64] = {0}, text[80];
    for (int i = 0; i < rounds; i++) {
        free(kept[sum % 64]);
        CHECK(kept[sum % 64] = malloc(sum % 3000));
        sum = sum * 31 + snprintf(text, sizeof text, "%5d %-4s %#lx %+hd %zu", i, "ab", sum, (short)i, sizeof text) + text[9];
    }
    for (int i = 0; i < 64; i++) free(kept[i]);
    return sum;
}

static int ends[2];
static u64 cleaned;
static void clean(void *sum) { __atomic_fetch_add(&cleaned, *(u64 *)sum, __ATOMIC_SEQ_CST); }

static void *until_cancelled(void *seed) {
    u64 sum = churn((u64)seed, 5000);
    pthread_cleanup_push(clean, &sum);
    CHECK(read(ends[0], &sum, 1) < 0);
    pthread_cleanup_pop(0);
    return 0;
}

int main(int argc, char **argv) {
    u64 sum = churn(1, 20000);
    if (FULL) {
        pthread_t threads[4];
        void *result;
        int status;
        CHECK(!pipe(ends));
        for (u64 i = 0; i < 4; i++) CHECK(!pthread_create(&threads[i], 0, until_cancelled, (void *)i));
        if (!fork()) _exit(churn(7, 2000) % 100);
        CHECK(wait(&status) > 0 && WIFEXITED(status));
        for (int i = 0; i < 4; i++) CHECK(!pthread_cancel(threads[i]));
        for (int i = 0; i < 4; i++) CHECK(!pthread_join(threads[i], &result) && result == PTHREAD_CANCELED);
        printf("%d %lx %8.3f %*c\n", WEXITSTATUS(status), cleaned, 1.5, 3, 'x');
    }
    printf("%016lx\n", sum);
}
