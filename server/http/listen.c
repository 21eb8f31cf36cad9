#include "server/http/listen.h"

#include "base/macros.h"

#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

enum { MAX_CONNECTIONS = 16384, OTHER_DESCRIPTORS = 128, MIN_CONNECTIONS = 16, INHERITED_FD = 3 };

static int listen_on(const struct addrinfo *address)
{
    int fd = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -errno;
    const int on = 1;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on); /* Connections inherit it. */
    if (bind(fd, address->ai_addr, address->ai_addrlen) == 0 && listen(fd, MAX_CONNECTIONS) == 0)
        return fd;
    int code = errno;
    close(fd);
    return -code;
}

static void describe(int fd, char url[MAX_URL_BYTES])
{
    struct sockaddr_storage address;
    socklen_t size_bytes = sizeof address;
    char host[64] = "", port[8] = "";
    if (getsockname(fd, (struct sockaddr *)&address, &size_bytes) == 0)
        getnameinfo((struct sockaddr *)&address, size_bytes, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV);
    bool is_ipv6 = strchr(host, ':') != NULL;
    snprintf(url, MAX_URL_BYTES, is_ipv6 ? "http://[%s]:%s" : "http://%s:%s", host, port);
}

bool listen_is_inherited(void)
{
    const char *pid = getenv("LISTEN_PID");
    return pid && strtol(pid, NULL, 10) == getpid();
}

static int inherited_option(int name)
{
    int value;
    return getsockopt(INHERITED_FD, SOL_SOCKET, name, &value, &(socklen_t){sizeof value}) == 0 ? value : 0;
}

int listen_adopt(struct error *err)
{
    const char *n_sockets = getenv("LISTEN_FDS");
    if (!n_sockets || strcmp(n_sockets, "1") != 0 || inherited_option(SO_PROTOCOL) != IPPROTO_TCP ||
        !inherited_option(SO_ACCEPTCONN))
        return error_set(err, EINVAL,
                         "socket activation needs one TCP socket; give the socket unit one "
                         "ListenStream=ADDRESS:PORT, and Accept=no");
    setsockopt(INHERITED_FD, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    if (fcntl(INHERITED_FD, F_SETFD, FD_CLOEXEC) < 0 || fcntl(INHERITED_FD, F_SETFL, O_NONBLOCK) < 0)
        return error_set(err, errno, "cannot use the inherited socket: %m");
    return 0;
}

int listen_open(const char *host, int port, char url[MAX_URL_BYTES], struct error *err)
{
    if (listen_is_inherited()) {
        describe(INHERITED_FD, url);
        return INHERITED_FD;
    }
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo *addresses;
    int rc = getaddrinfo(host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &addresses);
    if (rc != 0)
        return error_set(err, EINVAL,
                         "cannot listen on --host %s: %s; give an address alone, such as 0.0.0.0", host,
                         gai_strerror(rc));

    /* A name may have an address of a family that is switched off. A taken port is no reason to move on. */
    int fd = -EADDRNOTAVAIL;
    for (const struct addrinfo *at = addresses; at && fd < 0 && fd != -EADDRINUSE; at = at->ai_next)
        fd = listen_on(at);
    freeaddrinfo(addresses);
    if (fd < 0)
        return error_set(err, -fd, "cannot listen on %s port %d: %m; choose another %s", host, port,
                         fd == -EADDRINUSE || fd == -EACCES ? "--port" : "--host");
    describe(fd, url);
    return fd;
}

unsigned listen_raise_connection_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) < 0)
        return MIN_CONNECTIONS;
    struct rlimit raised = {MIN(limit.rlim_max, MAX_CONNECTIONS + OTHER_DESCRIPTORS), limit.rlim_max};
    if (raised.rlim_cur > limit.rlim_cur && setrlimit(RLIMIT_NOFILE, &raised) == 0)
        limit = raised;
    if (limit.rlim_cur < MIN_CONNECTIONS + OTHER_DESCRIPTORS)
        return MIN_CONNECTIONS;
    return (unsigned)MIN(limit.rlim_cur - OTHER_DESCRIPTORS, MAX_CONNECTIONS);
}
