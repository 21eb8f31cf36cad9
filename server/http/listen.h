/* listen: the server's socket. */
#pragma once
#include "base/error.h"

enum { MAX_URL_BYTES = 96 };

/* Returns a non-blocking listening socket, and in `url` the address that it really has. */
int listen_open(const char *host, int port, char url[MAX_URL_BYTES], struct error *err);

/* Raises the limit on descriptors as far as is allowed, and returns how many connections fit. */
unsigned listen_raise_connection_limit(void);
