/* The process must start as it would have: no extra descriptor or variable, and errno still zero. */
#include "check.h"
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <unistd.h>

int main(void) {
    u64 sum = errno;
    for (int descriptor = 0; descriptor < 1000; descriptor++) sum = sum * 3 + (fcntl(descriptor, F_GETFD) >= 0);
    for (char **variable = environ; *variable; variable++) sum = sum * 3 + strlen(*variable);
    for (int number = 1; number < 32; number++) {
        struct sigaction action;
        sigaction(number, 0, &action);
        sum = sum * 3 + (action.sa_handler == SIG_DFL);
    }
    printf("%016lx\n", sum);
}
