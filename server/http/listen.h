/* listen: the server's socket. */
#pragma once
#include "base/error.h"

#include <stdbool.h>

enum { MAX_URL_BYTES = 96 };

/* Whether the socket was opened by systemd, as in sd_listen_fds(3), and so outlives this process. */
bool listen_is_inherited(void);

/* Keeps an inherited socket from child processes, and checks that it can be used. Call it before any is started. */
int listen_adopt(struct error *err);

/* Returns a non-blocking listening socket, and in `url` the address that it really has.
 * An inherited socket takes the place of host and port. */
int listen_open(const char *host, int port, char url[MAX_URL_BYTES], struct error *err);

/* Raises the limit on descriptors as far as is allowed, and returns how many connections fit. */
unsigned listen_raise_connection_limit(void);
