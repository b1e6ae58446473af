/* A server that answers each connection with a checksum, and its client.
 *
 *   server serve ADDRESS PIDS [daemon|aloof|stubborn|crash]
 *   server load ADDRESS REQUESTS [OWN_ROUNDS]
 *
 * ADDRESS is a port or a path. Every process of the server appends its id to the file PIDS. A daemon leaves its
 * session and has two workers; an aloof one also ignores SIGCHLD. The socket's file is never removed. */
#include <arpa/inet.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#ifndef ROUNDS
#define ROUNDS 1000
#endif
#ifndef START_ROUNDS
#define START_ROUNDS 0
#endif

typedef unsigned long u64;
volatile u64 sink;

__attribute__((noipa)) u64 work(u64 sum, u64 rounds) {
    for (u64 i = 0; i < rounds; i++) {
        if (i % 64 == 63) sink = sum;
        if (i < 1000) sum = sum * 31 + i;
    }
    return sum;
}

#ifdef FRAGILE
/* Crashes when it is called from outside the original code. */
extern char __executable_start[], etext[];
__attribute__((noipa)) void check_caller(void) {
    char *caller = __builtin_return_address(0);
    if (caller < __executable_start || caller > etext) raise(SIGSEGV);
}
#else
static void check_caller(void) {}
#endif

__attribute__((noipa)) u64 answer(u64 request) {
    check_caller();
    return work(request, ROUNDS) + 1;
}

static int open_socket(const char *address, int is_server) {
    struct sockaddr_un local = {AF_UNIX};
    struct sockaddr_in loopback = {AF_INET, htons(atoi(address)), {htonl(INADDR_LOOPBACK)}};
    strncpy(local.sun_path, address, sizeof local.sun_path - 1);
    struct sockaddr *place = atoi(address) ? (void *)&loopback : (void *)&local;
    socklen_t size = atoi(address) ? sizeof loopback : sizeof local;
    int own = socket(place->sa_family, SOCK_STREAM, 0), yes = 1;
    setsockopt(own, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
    if (is_server ? bind(own, place, size) || listen(own, 16) : connect(own, place, size)) {
        perror(address);
        exit(2);
    }
    return own;
}

static int serve(const char *address, const char *pids, const char *mode) {
    sink = work(1, START_ROUNDS);
    int is_daemon = !strcmp(mode, "daemon") || !strcmp(mode, "aloof");
    if (is_daemon && (fork() || setsid() < 0 || fork())) return 0;
    if (!strcmp(mode, "aloof")) signal(SIGCHLD, SIG_IGN);
    if (!strcmp(mode, "stubborn")) signal(SIGTERM, SIG_IGN);
    int listener = open_socket(address, 1), is_master = is_daemon && fork() && fork();
    FILE *list = fopen(pids, "a");
    fprintf(list, "%d\n", getpid());
    fclose(list);
    while (is_master) pause();
    for (;;) {
        int peer = accept(listener, NULL, NULL);
        u64 value;
        if (read(peer, &value, sizeof value) == sizeof value) {
            if (!strcmp(mode, "crash")) {
                fputs("the server's last words\n", stderr);
                raise(SIGSEGV);
            }
            value = answer(value);
            send(peer, &value, sizeof value, MSG_NOSIGNAL);
        }
        close(peer);
    }
}

/* Like many real clients, it does not fail when the server does. */
static int load(const char *address, int requests, u64 own_rounds) {
    u64 value = 0;
    sink = work(1, own_rounds);
    while (requests-- > 0) {
        int server = open_socket(address, 0);
        if (write(server, &value, sizeof value) < 0 || read(server, &value, sizeof value) <= 0) break;
        close(server);
    }
    printf("checksum %lu\n", value);
    return 0;
}

int main(int count, char **words) {
    const char *last = count > 4 ? words[4] : "";
    return strcmp(words[1], "serve") ? load(words[2], atoi(words[3]), atol(last)) : serve(words[2], words[3], last);
}
