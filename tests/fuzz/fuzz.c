#include "tests/fuzz/fuzz.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <utf8proc.h>

struct part next_part(struct part *input)
{
    static const char divider[] = "\n====\n";
    const char *found = memmem(input->bytes, input->size_bytes, divider, strlen(divider));
    const struct part part = {input->bytes, found ? (size_t)(found - input->bytes) : input->size_bytes};
    const size_t taken_bytes = part.size_bytes + (found ? strlen(divider) : 0);
    *input = (struct part){input->bytes + taken_bytes, input->size_bytes - taken_bytes};
    return part;
}

const char *fuzz_folder(void)
{
    static char folder[PATH_MAX / 2];
    if (!*folder) {
        const char *parent = getenv("TMPDIR");
        snprintf(folder, sizeof folder, "%s/skimd-fuzz-XXXXXX", parent ? parent : "/tmp");
        if (!mkdtemp(folder))
            abort();
    }
    return folder;
}

void put_file(const char *name, struct part content)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", fuzz_folder(), name);
    unlink(path);
    if (content.size_bytes == 0)
        return;
    FILE *file = fopen(path, "wbe");
    if (!file || fwrite(content.bytes, content.size_bytes, 1, file) != 1 || fclose(file) != 0)
        abort();
}

bool is_utf8(const char *text, size_t size_bytes)
{
    for (size_t at = 0; at < size_bytes;) {
        int32_t c;
        utf8proc_ssize_t n_bytes =
            utf8proc_iterate((const uint8_t *)text + at, (utf8proc_ssize_t)(size_bytes - at), &c);
        if (n_bytes < 0)
            return false;
        at += (size_t)n_bytes;
    }
    return true;
}
