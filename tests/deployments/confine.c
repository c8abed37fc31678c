/* Preloaded into each deployment, so that it reaches nothing but the test's servers.
 *
 * It is in C because tracers have native code, which Python's audit hooks do not see.
 * CONFINE_PORTS lists the loopback ports that are allowed, as ",5432,6379,". Anything
 * else is refused before it leaves the process, and noted in the file CONFINE_LOG.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#define REAL(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

const int is_confined = 1;

static int refuse(const char *what, const char *where, int port) {
    const char *path = getenv("CONFINE_LOG");
    FILE *log = path ? fopen(path, "a") : NULL;
    if (log) {
        fprintf(log, "%s %s %d\n", what, where, port);
        fclose(log);
    }
    errno = EPERM;
    return 1;
}

static int is_loopback(const char *host) {
    return strcmp(host, "127.0.0.1") == 0 || strcmp(host, "::ffff:127.0.0.1") == 0;
}

static int refuses_address(const struct sockaddr *to, socklen_t size) {
    char host[NI_MAXHOST], port[NI_MAXSERV], entry[NI_MAXSERV + 2];
    const char *allowed = getenv("CONFINE_PORTS");
    if (!to)
        return 0; /* The socket is connected already. */
    if ((to->sa_family != AF_INET && to->sa_family != AF_INET6) ||
        getnameinfo(to, size, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0)
        return refuse("address family", "", to->sa_family);
    snprintf(entry, sizeof entry, ",%s,", port);
    if (is_loopback(host) && allowed && strstr(allowed, entry))
        return 0;
    return refuse("address", host, atoi(port));
}

/* The C library's resolver does not go through the functions below. */
static int refuses_name(const char *name) {
    return name && !is_loopback(name) && refuse("name", name, 0);
}

int connect(int fd, const struct sockaddr *to, socklen_t size) {
    return refuses_address(to, size) ? -1 : REAL(connect)(fd, to, size);
}

ssize_t sendto(int fd, const void *data, size_t length, int flags,
               const struct sockaddr *to, socklen_t size) {
    if (refuses_address(to, size))
        return -1;
    return REAL(sendto)(fd, data, length, flags, to, size);
}

ssize_t sendmsg(int fd, const struct msghdr *message, int flags) {
    if (refuses_address(message->msg_name, message->msg_namelen))
        return -1;
    return REAL(sendmsg)(fd, message, flags);
}

int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints,
                struct addrinfo **found) {
    if (refuses_name(name))
        return EAI_NONAME;
    return REAL(getaddrinfo)(name, service, hints, found);
}
