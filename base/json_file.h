/* json_file: reads a text_file as JSON. */
#pragma once
#include "base/error.h"

#include <jansson.h>

/* *out is the caller's to json_decref(). A failure, -ENOENT among them, leaves it untouched. */
int json_file_read(json_t **out, const char *path, size_t max_bytes, size_t json_flags, struct error *err);
