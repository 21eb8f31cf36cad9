/* A scratch model folder. Each test program has one, which lasts for its group of tests. */
#pragma once
#include <jansson.h>

#include "base/error.h"
#include "tests/unit/test.h"

extern char folder[];

int folder_setup(void **state);
int folder_teardown(void **state);

void folder_clear(void);
const char *folder_path(const char *name); /* Holds until the next call. */
void folder_write(const char *name, const void *data, size_t size_bytes);
void folder_write_text(const char *name, const char *text);

/* Parses an object's members, written with ' for ". */
json_t *parse_members(const char *members);

/* Writes the config.json of a tiny Llama, with these members added or replaced. No size is a multiple of 128.
 */
void folder_write_config(const char *changes);

/* The call failed, with a message that contains the text. */
void assert_refused(int rc, const struct error *err, const char *text);
