#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>

enum { MAX_TEXT_BYTES = 1024, MAX_PREFIX_BYTES = 32, ESCAPE_BYTES = 4 };

void log_write(enum log_level level, const char *format, ...)
{
    static const char *const prefixes[] = {"skimd: ", "skimd: warning: ", "skimd: error: "};
    char text[MAX_TEXT_BYTES];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);

    char line[MAX_PREFIX_BYTES + ESCAPE_BYTES * MAX_TEXT_BYTES];
    int n_bytes = snprintf(line, sizeof line, "%s", prefixes[level]);
    for (const unsigned char *c = (const unsigned char *)text; *c; c++) {
        if (*c < ' ' || *c == 0x7f)
            n_bytes += snprintf(line + n_bytes, ESCAPE_BYTES + 1, "\\x%02x", *c);
        else
            line[n_bytes++] = (char)*c;
    }
    line[n_bytes++] = '\n';
    fwrite(line, 1, (size_t)n_bytes, stderr); /* One write, so that threads' lines do not mix. */
}
