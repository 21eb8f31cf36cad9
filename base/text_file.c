#include "base/text_file.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

static int read_all(struct buffer *out, const char *path, size_t max_bytes, struct error *err)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* Opening a FIFO would wait for a writer. */
    if (fd < 0)
        return error_set(err, errno, "cannot open %s: %m", path);
    fcntl(fd, F_SETFL, 0);
    int rc = 0;
    char chunk[16384];
    for (ssize_t n_bytes = -1; n_bytes != 0 && rc == 0;) {
        n_bytes = read(fd, chunk, sizeof chunk);
        if (n_bytes >= 0)
            buffer_append(out, chunk, (size_t)n_bytes);
        if ((n_bytes < 0 && errno != EINTR) || out->failed)
            rc = error_set(err, out->failed ? ENOMEM : errno, "cannot read %s: %m", path);
        else if (out->size_bytes > max_bytes)
            rc = error_set(err, EFBIG, "%s is larger than %zu MiB", path, max_bytes >> 20);
    }
    close(fd);
    return rc;
}

static bool starts_with(const struct buffer *text, const char *prefix)
{
    return text->size_bytes >= strlen(prefix) && memcmp(text->data, prefix, strlen(prefix)) == 0;
}

int text_file_read(struct buffer *out, const char *path, size_t max_bytes, struct error *err)
{
    int rc = read_all(out, path, max_bytes, err);
    if (rc == 0 && (starts_with(out, "\xff\xfe") || starts_with(out, "\xfe\xff")))
        rc = error_set(err, EINVAL, "%s is UTF-16; save it as UTF-8", path);
    if (rc == 0 && starts_with(out, "version https://git-lfs"))
        rc = error_set(err, EINVAL, "%s is only a Git LFS pointer; run git lfs pull", path);
    if (rc < 0) {
        buffer_free(out);
    } else if (starts_with(out, "\xef\xbb\xbf")) {
        memmove(out->data, out->data + 3, out->size_bytes - 3);
        buffer_truncate(out, out->size_bytes - 3);
    }
    return rc;
}
