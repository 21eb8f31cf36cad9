#include "kernels/public/checks.h"

#include <inttypes.h>

enum { ALIGNMENT_BYTES = 16, MAX_STRUCT_BYTES = 4096 };

_Thread_local struct error last_error;

#define refuse(...) (error_format(&last_error, EINVAL, __VA_ARGS__), false)

bool check_given(const char *name, const void *pointer)
{
    return pointer || refuse("%s is NULL", name);
}

bool check_memory(const char *name, const void *pointer)
{
    return check_given(name, pointer) &&
           ((uintptr_t)pointer % ALIGNMENT_BYTES == 0 ||
            refuse("%s must start at a multiple of %d bytes", name, ALIGNMENT_BYTES));
}

bool check_range(const char *name, int64_t value, int64_t min, int64_t max, int64_t step)
{
    if (value < min || value > max)
        return refuse("%s is %" PRId64 ", but must be from %" PRId64 " to %" PRId64, name, value, min, max);
    return value % step == 0 ||
           refuse("%s is %" PRId64 ", but must be a multiple of %" PRId64, name, value, step);
}

bool check_struct(const char *name, const void *given, size_t known_bytes)
{
    if (!check_given(name, given))
        return false;
    size_t size_bytes = *(const size_t *)given;
    if (size_bytes < known_bytes || size_bytes > MAX_STRUCT_BYTES)
        return refuse("%s->size_bytes is %zu; set it to the struct's size", name, size_bytes);
    for (size_t i = known_bytes; i < size_bytes; i++)
        if (((const char *)given)[i] != 0)
            return refuse("%s has a field that libskim " SKIMD_VERSION " does not know; update the library",
                          name);
    return true;
}

bool check_type(enum dtype *out, const char *name, int64_t type, enum skim_type last)
{
    static const struct {
        enum dtype type;
        const char *choices; /* When it is the last. */
    } types[] = {
        [SKIM_BF16] = {DTYPE_BF16, "SKIM_BF16"},
        [SKIM_F16] = {DTYPE_F16, "SKIM_BF16 or SKIM_F16"},
        [SKIM_F32] = {DTYPE_F32, "SKIM_BF16, SKIM_F16 or SKIM_F32"},
        [SKIM_FP8_E4M3] = {DTYPE_FP8, "SKIM_BF16, SKIM_F16, SKIM_F32 or SKIM_FP8_E4M3"},
    };
    if (type < SKIM_BF16 || type > last)
        return refuse("%s is %" PRId64 ", but must be %s", name, type, types[last].choices);
    *out = types[type].type;
    return true;
}
