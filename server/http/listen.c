#include "server/http/listen.h"

#include "base/macros.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

enum { MAX_CONNECTIONS = 16384, OTHER_DESCRIPTORS = 128, MIN_CONNECTIONS = 16 };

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

int listen_open(const char *host, int port, char url[MAX_URL_BYTES], struct error *err)
{
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo *addresses;
    int rc = getaddrinfo(host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &addresses);
    if (rc != 0)
        return error_set(err, EINVAL, "cannot listen on --host %s: %s", host, gai_strerror(rc));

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
