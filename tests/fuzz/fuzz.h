/* fuzz: what the libFuzzer targets share. A target checks its results with assert(). */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size_bytes);

struct part {
    const char *bytes;
    size_t size_bytes;
};

/* Takes the next part off an input whose parts are divided by lines of "====". Empty after the last. */
struct part next_part(struct part *input);

/* A temporary folder, the same for the whole run. */
const char *fuzz_folder(void);

/* Writes a file in that folder, or removes it if there is no content. */
void put_file(const char *name, struct part content);

bool is_utf8(const char *text, size_t size_bytes);
