/* text_file: reads a file as people save them, from a folder that nobody vouches for. */
#pragma once
#include "base/buffer.h"
#include "base/error.h"

/* Fills an empty buffer, without a byte order mark. Refuses UTF-16 and Git LFS pointers by name. A pipe that
 * nobody writes to reads as empty. On failure, -ENOENT among them, the buffer stays empty. */
int text_file_read(struct buffer *out, const char *path, size_t max_bytes, struct error *err);
