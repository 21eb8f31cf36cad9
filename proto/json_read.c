#include "proto/json_read.h"

#include <ctype.h>
#include <stdbool.h>
#include <string.h>

enum { ESCAPE_BYTES = 6 }; /* \uXXXX */

enum surrogate { SURROGATE_NONE, SURROGATE_HIGH, SURROGATE_LOW };

static enum surrogate surrogate_at(const char *at, const char *end)
{
    if (end - at < ESCAPE_BYTES || at[0] != '\\' || at[1] != 'u' || (at[2] != 'd' && at[2] != 'D'))
        return SURROGATE_NONE;
    for (int i = 3; i < ESCAPE_BYTES; i++)
        if (!isxdigit((unsigned char)at[i]))
            return SURROGATE_NONE;
    int digit = tolower((unsigned char)at[3]);
    return digit >= 'c' ? SURROGATE_LOW : digit >= '8' ? SURROGATE_HIGH : SURROGATE_NONE;
}

/* Starts after the opening quote and returns the place after the closing one. */
static char *mend_string(char *at, char *end)
{
    while (at < end && *at != '"') {
        enum surrogate half = *at == '\\' ? surrogate_at(at, end) : SURROGATE_NONE;
        if (half == SURROGATE_NONE)
            at += *at == '\\' && at + 1 < end ? 2 : 1;
        else if (half == SURROGATE_HIGH && surrogate_at(at + ESCAPE_BYTES, end) == SURROGATE_LOW)
            at += 2 * ESCAPE_BYTES;
        else
            at = mempcpy(at, "\\ufffd", ESCAPE_BYTES);
    }
    return at < end ? at + 1 : end;
}

/* Starts at the first digit and returns the place after the number. */
static char *mend_number(char *start, char *end, bool negative)
{
    bool is_integer = true;
    char *at = start;
    for (; at < end; at++) {
        if (*at == '.' || *at == 'e' || *at == 'E' || *at == '+' || *at == '-')
            is_integer = false;
        else if (!isdigit((unsigned char)*at))
            break;
    }
    const char *limit = negative ? "9223372036854775808" : "9223372036854775807";
    size_t n_digits = (size_t)(at - start), n_limit_digits = strlen(limit);
    if (is_integer && n_digits >= n_limit_digits &&
        (n_digits > n_limit_digits || memcmp(start, limit, n_digits) > 0))
        memcpy(at - 2, (char[]){'e', '2'}, 2); /* The last two digits are below a double's precision. */
    return at;
}

/* One pass that mends the text and sizes it up. Whether it is JSON at all is left to the parser. */
static int mend_and_measure(char *text, char *end, struct api_error *err)
{
    size_t n_values = 0, n_containers = 0;
    long depth = 0;
    for (char *at = text; at < end;) {
        if (isdigit((unsigned char)*at)) {
            at = mend_number(at, end, at > text && at[-1] == '-');
            continue;
        }
        char c = *at++;
        if (c == '"') {
            at = mend_string(at, end);
        } else if (c == ',' || c == ':') {
            n_values++;
        } else if (c == ']' || c == '}') {
            depth--;
        } else if (c == '[' || c == '{') {
            n_values++;
            n_containers++;
            if (++depth > JSON_READ_MAX_DEPTH)
                return api_invalid(err, NULL, "the body nests deeper than %d levels", JSON_READ_MAX_DEPTH);
        }
    }
    if (n_values > JSON_READ_MAX_VALUES)
        return api_invalid(err, NULL, "the body has more than %d JSON values", JSON_READ_MAX_VALUES);
    if (n_containers > JSON_READ_MAX_CONTAINERS)
        return api_invalid(err, NULL, "the body has more than %d lists and objects",
                           JSON_READ_MAX_CONTAINERS);
    return 0;
}

static bool starts_with(const char *text, size_t size_bytes, const char *prefix)
{
    return size_bytes >= strlen(prefix) && memcmp(text, prefix, strlen(prefix)) == 0;
}

/* What is wrong with a body that is plainly not JSON in UTF-8, or NULL. */
static const char *diagnose_encoding(const char *text, size_t size_bytes)
{
    if (size_bytes == 0)
        return "is empty; send a JSON object";
    if (starts_with(text, size_bytes, "\xff\xfe") || starts_with(text, size_bytes, "\xfe\xff") ||
        (size_bytes >= 2 && (text[0] == '\0' || text[1] == '\0')))
        return "looks like UTF-16; send it as UTF-8";
    if (starts_with(text, size_bytes, "\x1f\x8b"))
        return "is compressed; send it without Content-Encoding";
    return NULL;
}

json_t *json_read_object(char *text, size_t size_bytes, struct api_error *err)
{
    const char *fault = diagnose_encoding(text, size_bytes);
    if (fault) {
        api_error_format(err, HTTP_BAD_REQUEST, NULL, NULL, "the body %s", fault);
        return NULL;
    }
    if (starts_with(text, size_bytes, "\xef\xbb\xbf"))
        memset(text, ' ', 3);
    if (mend_and_measure(text, text + size_bytes, err) < 0)
        return NULL;

    json_error_t cause;
    json_t *json = json_loadb(text, size_bytes, JSON_ALLOW_NUL | JSON_DECODE_ANY, &cause);
    if (json_is_object(json))
        return json;
    if (json)
        api_error_format(err, HTTP_BAD_REQUEST, NULL, NULL, "the body must be a JSON object");
    else
        api_error_format(err, HTTP_BAD_REQUEST, NULL, NULL,
                         "the body is not valid %s at line %d, column %d: %s",
                         json_error_code(&cause) == json_error_invalid_utf8 ? "UTF-8" : "JSON", cause.line,
                         cause.column, cause.text);
    json_decref(json);
    return NULL;
}
