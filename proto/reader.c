#include "proto/reader.h"

#include "base/macros.h"
#include "proto/json_read.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void reader_refuse(struct reader *reader, const char *name, const char *format, ...)
{
    if (reader->failed)
        return;
    char message[sizeof reader->err->message];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    api_error_format(reader->err, HTTP_BAD_REQUEST, name, NULL, "%s", message);
    reader->failed = true;
}

void reader_out_of_memory(struct reader *reader)
{
    if (!reader->failed)
        (void)api_out_of_memory(reader->err);
    reader->failed = true;
}

json_t *reader_keep(struct reader *reader, const char *name, json_t *value)
{
    if (json_object_set_new(reader->object, name, value) == 0)
        return value;
    reader_out_of_memory(reader);
    return NULL;
}

json_t *value_get(const json_t *object, const char *name)
{
    json_t *value = json_object_get(object, name);
    return json_is_null(value) ? NULL : value;
}

json_t *reader_require(struct reader *reader, const char *name)
{
    json_t *value = value_get(reader->object, name);
    if (!value)
        reader_refuse(reader, name, "%s is required", name);
    return value;
}

json_t *reader_object(struct reader *reader, const char *name)
{
    json_t *value = value_get(reader->object, name);
    if (!value || json_is_object(value))
        return value;
    reader_refuse(reader, name, "%s must be an object", name);
    return NULL;
}

json_t *reader_list(struct reader *reader, const char *name)
{
    json_t *value = value_get(reader->object, name);
    if (value && !json_is_array(value))
        reader_refuse(reader, name, "%s must be a list", name);
    return json_array_size(value) > 0 ? value : NULL;
}

bool reader_bool(struct reader *reader, const char *name, bool *out)
{
    const json_t *value = value_get(reader->object, name);
    if (json_is_boolean(value))
        *out = json_is_true(value);
    else if (value)
        reader_refuse(reader, name, "%s must be true or false", name);
    return json_is_boolean(value);
}

bool reader_c_string(struct reader *reader, const char *name, const char **out)
{
    const json_t *value = value_get(reader->object, name);
    if (!value)
        return false;
    if (!json_is_string(value) || strlen(json_string_value(value)) != json_string_length(value)) {
        reader_refuse(reader, name, "%s must be a string%s", name,
                      json_is_string(value) ? " without NUL" : "");
        return false;
    }
    *out = json_string_value(value);
    return true;
}

bool reader_float(struct reader *reader, const char *name, double min, double max, float *out)
{
    const json_t *value = value_get(reader->object, name);
    if (!value)
        return false;
    double number = json_number_value(value);
    if (!json_is_number(value) || number < min || number > max) {
        reader_refuse(reader, name, "%s must be a number from %g to %g", name, min, max);
        return false;
    }
    *out = (float)number;
    return true;
}

bool reader_int32(struct reader *reader, const char *name, int32_t min, int32_t max, int32_t *out)
{
    const json_t *value = value_get(reader->object, name);
    if (!value)
        return false;
    int64_t number;
    if (value_to_integer(value, &number) && number >= min && MIN(number, INT32_MAX) <= max) {
        *out = (int32_t)MIN(number, INT32_MAX);
        return true;
    }
    if (max == INT32_MAX)
        reader_refuse(reader, name, "%s must be an integer of %d or more", name, min);
    else
        reader_refuse(reader, name, "%s must be an integer from %d to %d", name, min, max);
    return false;
}

int32_t *reader_tokens(struct reader *reader, const char *name, const json_t *list, size_t first,
                       size_t n_tokens)
{
    int32_t *tokens = malloc(MAX(n_tokens, 1) * sizeof *tokens);
    if (!tokens) {
        reader_out_of_memory(reader);
        return NULL;
    }
    for (size_t i = 0; i < n_tokens; i++) {
        int64_t id;
        if (!value_to_integer(json_array_get(list, first + i), &id) || id < 0 ||
            id >= reader->model->vocab_size) {
            reader_refuse(reader, name,
                          "%s must hold token ids from 0 to %d, and the one at index %zu is not", name,
                          reader->model->vocab_size - 1, first + i);
            free(tokens);
            return NULL;
        }
        tokens[i] = (int32_t)id;
    }
    return tokens;
}

json_t *reader_parse_object(struct reader *reader, const json_t *string)
{
    size_t size_bytes = json_string_length(string);
    char *text = malloc(size_bytes + 1); /* Parsing rewrites it. */
    if (!text) {
        reader_out_of_memory(reader);
        return NULL;
    }
    memcpy(text, json_string_value(string), size_bytes);
    struct api_error ignored;
    json_t *object = json_read_object(text, size_bytes, &ignored);
    free(text);
    return object;
}

bool value_to_integer(const json_t *value, int64_t *out)
{
    if (json_is_integer(value)) {
        *out = json_integer_value(value);
        return true;
    }
    double real = json_real_value(value);
    if (!json_is_real(value) || real != trunc(real))
        return false;
    *out = real >= 0x1p63 ? INT64_MAX : real <= -0x1p63 ? INT64_MIN : (int64_t)real;
    return true;
}

bool value_is(const json_t *value, const char *string)
{
    return json_is_string(value) && json_string_length(value) == strlen(string) &&
           strcmp(json_string_value(value), string) == 0;
}

bool value_is_empty(const json_t *value)
{
    return !value || json_is_false(value) || value_is(value, "") ||
           (json_is_array(value) && json_array_size(value) == 0) ||
           (json_is_object(value) && json_object_size(value) == 0);
}
