/* page: the files of the page at `/`, built into the binary. Any thread. */
#pragma once
#include <stddef.h>

/* The page may load its own files and call its own server, and no string may become markup or script. */
#define PAGE_SECURITY_POLICY                                                                                 \
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "          \
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"

struct page_file {
    const char *content_type;
    const char *data;
    size_t size_bytes;
};

/* The file at a URL's path, which is "/" or "/page/NAME", or NULL. It is never freed. */
const struct page_file *page_find(const char *path);
