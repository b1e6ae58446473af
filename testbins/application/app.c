/* A launcher that finds all else from its own path: a library, plug-ins that it unloads again, data and a helper. */
#include <dlfcn.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "work.h"

unsigned long core_work(unsigned long), touchy(unsigned long);

static char *beside(const char *name) {
    static char path[4096];
    ssize_t length = readlink("/proc/self/exe", path, sizeof path - 64);
    if (length < 0) exit(2);
    path[length] = 0;
    strcpy(strrchr(path, '/') + 1, name);
    return path;
}

static unsigned long call_plugin(const char *file, const char *name, unsigned long rounds) {
    void *plugin = dlopen(beside(file), RTLD_NOW);
    if (!plugin) exit(3);
    unsigned long sum = rounds ? ((unsigned long (*)(unsigned long))dlsym(plugin, name))(rounds) : 0;
    dlclose(plugin);
    return sum;
}

int main(int count, char **arguments) {
    unsigned long rounds = atol(arguments[1]), sum = core_work(rounds);
    sum += call_plugin("../plugins/busy.so", "busy_work", rounds / 4);
    sum += call_plugin("../plugins/lazy.so", "lazy_work", 0);
    FILE *data = fopen(beside("../share/data"), "r");
    if (!data) return 4;
    printf("app %lx %d\n", count > 2 ? touchy(sum) : sum, fgetc(data));
    fflush(stdout);
    int status = 0;
    if (fork() == 0) _exit(execl(beside("../libexec/helper"), "helper", arguments[1], (char *)0));
    wait(&status);
    if (WIFSIGNALED(status)) __builtin_trap();
    return status != 0;
}
