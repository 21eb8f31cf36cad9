#include "server/http/page/page.h"

#include <string.h>

#include "base/macros.h"

static const struct {
    const char *path;
    struct page_file file;
} files[] = {
#include "server/http/page/files.inc"
};

const struct page_file *page_find(const char *path)
{
    for (size_t i = 0; i < ARRAY_LEN(files); i++)
        if (strcmp(files[i].path, path) == 0)
            return &files[i].file;
    return NULL;
}
