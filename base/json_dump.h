/* json_dump: appends a jansson value to a buffer. In a header, so that base links no JSON library. */
#pragma once
#include "base/buffer.h"

#include <jansson.h>

static inline int json_dump_piece(const char *bytes, size_t size_bytes, void *out)
{
    buffer_append(out, bytes, size_bytes);
    return 0;
}

/* `flags` are jansson's. Its failure becomes that of `out`. */
static inline void json_dump_append(struct buffer *out, const json_t *value, size_t flags)
{
    if (json_dump_callback(value, json_dump_piece, out, flags) < 0)
        out->failed = true;
}
