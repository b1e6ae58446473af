/* Clang's checks across libraries find a library's own by walking from its dynamic symbols to their strings. A call of
   the wrong type must be stopped, and a right one must not. */
//# flags: -flto -fsanitize=cfi -fsanitize-cfi-cross-dso -fvisibility=default -fno-sanitize-ignorelist
//# libs: -lplugin
#include "check.h"
#include <signal.h>
#include <unistd.h>

void *handler(void);

static void stopped(int signal) {
    puts("stopped");
    fflush(stdout);
    _exit(0);
}

int main(int argc, char **argv) {
    void *volatile function = handler();
    long sum = 0;
    for (int i = 0; i < 20000; i++) sum += ((int (*)(int))function)(i);
    printf("%ld\n", sum);
    signal(SIGILL, stopped);
    if (FULL) CHECK(!((long (*)(long, long))function)(1, 2));
}
