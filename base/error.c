#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void error_format(struct error *err, int code, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    err->code = code;
    errno = code;
    vsnprintf(err->message, sizeof err->message, format, args);
    va_end(args);
}

void error_prepend(struct error *err, const char *format, ...)
{
    const struct error cause = *err;
    va_list args;
    va_start(args, format);
    vsnprintf(err->message, sizeof err->message, format, args);
    va_end(args);
    strncat(err->message, ": ", sizeof err->message - 1 - strlen(err->message));
    size_t used = strlen(err->message);
    size_t n_bytes = strnlen(cause.message, sizeof err->message - 1 - used);
    memcpy(err->message + used, cause.message, n_bytes);
    err->message[used + n_bytes] = '\0';
}
