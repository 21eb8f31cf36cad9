/* Values are checked by jansson, and then copied as the model spelled them: printing them again would change
 * 0.1 and any integer beyond 64 bits. */
#include "server/text/answer/call_format.h"

#include "base/json_dump.h"
#include "base/macros.h"

#include <string.h>

/* <tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call> */
const struct call_format call_format_hermes = {
    .name = "hermes",
    .signs = {"<tool_call>", "\"arguments"},
    .open = "<tool_call>",
    .close = "</tool_call>",
    .first = '{',
    .is_json = true,
};

/* {"name": "f", "parameters": {"a": 1}} */
const struct call_format call_format_llama3 = {
    .name = "llama3_json",
    .signs = {"ipython", "\"parameters"},
    .open = "<|python_tag|>",
    .first = '{',
    .is_json = true,
};

/* <function name="f"><param name="a">1</param></function> */
const struct call_format call_format_minicpm = {
    .name = "minicpm5",
    .signs = {"<function name=", "<param name="},
    .open = "<function name=\"",
    .close = "</function>",
    .quote_open = "<![CDATA[",
    .quote_close = "]]>",
    .name_open = "",
    .name_close = "\">",
    .key_open = "<param name=\"",
    .value_close = "</param>",
    .arguments_close = "",
};

/* <tool_call><function=f><parameter=a>1</parameter></function></tool_call> */
const struct call_format call_format_qwen_xml = {
    .name = "qwen3_coder",
    .signs = {"<function=", "<parameter="},
    .open = "<tool_call>",
    .close = "</tool_call>",
    .first = '<',
    .quote_open = "<parameter=",
    .quote_close = "</parameter>",
    .name_open = "<function=",
    .name_close = ">",
    .key_open = "<parameter=",
    .value_close = "</parameter>",
    .arguments_close = "</function>",
};

bool call_format_has_marker(const struct call_format *format, const char *bytes, size_t size_bytes)
{
    const char *const markers[] = {
        format->open,      format->close,    format->quote_open,  format->quote_close,
        format->name_open, format->key_open, format->value_close, format->arguments_close,
    };
    for (size_t i = 0; i < ARRAY_LEN(markers); i++)
        if (markers[i] && memmem(markers[i], strlen(markers[i]), bytes, size_bytes))
            return true;
    return false;
}

void tool_call_free(struct tool_call *call)
{
    buffer_free(&call->name);
    buffer_free(&call->arguments);
}

/* Signatures */

enum { MAY_BE_STRING = 1, MAY_BE_NULL = 2, MAY_BE_OTHER = 4 };

static int kinds_named(const json_t *type)
{
    const char *name = json_string_value(type);
    if (!name)
        return 0;
    return strcmp(name, "string") == 0 ? MAY_BE_STRING
           : strcmp(name, "null") == 0 ? MAY_BE_NULL
                                       : MAY_BE_OTHER;
}

/* 0 if the schema does not say. The limit on a body's depth bounds the recursion. */
static int kinds_allowed(const json_t *schema)
{
    const json_t *type = json_object_get(schema, "type"), *item;
    int kinds = kinds_named(type);
    size_t i;
    json_array_foreach(type, i, item) kinds |= kinds_named(item);
    json_array_foreach(json_object_get(schema, "anyOf"), i, item) kinds |= kinds_allowed(item);
    json_array_foreach(json_object_get(schema, "oneOf"), i, item) kinds |= kinds_allowed(item);
    json_array_foreach(json_object_get(schema, "enum"), i, item)
    {
        kinds |= json_is_string(item) ? MAY_BE_STRING : json_is_null(item) ? MAY_BE_NULL : MAY_BE_OTHER;
    }
    return kinds;
}

static json_t *signature_new(const json_t *function)
{
    json_t *signature = json_object(), *schema;
    json_t *properties = json_object_get(json_object_get(function, "parameters"), "properties");
    const char *key;
    json_object_foreach(properties, key, schema)
    {
        if (json_object_set_new(signature, key, json_integer(kinds_allowed(schema))) < 0) {
            json_decref(signature);
            return NULL;
        }
    }
    return signature;
}

json_t *call_signatures_new(const json_t *tools)
{
    json_t *signatures = json_object();
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *function = json_object_get(json_array_get(tools, i), "function");
        const char *name = json_string_value(json_object_get(function, "name"));
        if (name && json_object_set_new(signatures, name, signature_new(function)) < 0) {
            json_decref(signatures);
            return NULL;
        }
    }
    return signatures;
}

/* Text that is being read */

struct cursor {
    const char *at, *end;
};

static size_t n_left(struct cursor text)
{
    return (size_t)(text.end - text.at);
}

static bool take(struct cursor *text, const char *literal)
{
    size_t size_bytes = strlen(literal);
    if (n_left(*text) < size_bytes || memcmp(text->at, literal, size_bytes) != 0)
        return false;
    text->at += size_bytes;
    return true;
}

static bool take_after_blanks(struct cursor *text, const char *literal)
{
    while (text->at < text->end && is_blank(*text->at))
        text->at++;
    return take(text, literal);
}

static bool take_until(struct cursor *text, const char *literal, struct cursor *before)
{
    const char *found = memmem(text->at, n_left(*text), literal, strlen(literal));
    if (!found)
        return false;
    *before = (struct cursor){text->at, found};
    text->at = found + strlen(literal);
    return true;
}

static bool only_blanks_left(struct cursor text)
{
    return take_after_blanks(&text, "") && n_left(text) == 0;
}

/* A new reference, or NULL. */
static json_t *take_json(struct cursor *text, struct cursor *spelling)
{
    take_after_blanks(text, "");
    json_error_t stop;
    size_t flags = JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL;
    json_t *value = json_loadb(text->at, n_left(*text), flags, &stop);
    if (value) {
        *spelling = (struct cursor){text->at, text->at + stop.position};
        text->at = spelling->end;
    }
    return value;
}

/* Appends the text, without the blanks around it, if it is one JSON value: any, or else an object. */
static bool copy_json(struct buffer *out, struct cursor text, bool any)
{
    struct cursor spelling;
    json_t *value = take_json(&text, &spelling);
    bool is_valid = value && (any || json_is_object(value)) && only_blanks_left(text);
    if (is_valid)
        buffer_append(out, spelling.at, n_left(spelling));
    json_decref(value);
    return is_valid;
}

/* Calls in JSON */

static struct cursor cursor_of(const json_t *string)
{
    return (struct cursor){json_string_value(string), json_string_value(string) + json_string_length(string)};
}

/* Models of either format use the other's key at times, or put the arguments inside a string. */
static bool read_member(const char *key, const json_t *value, struct cursor spelling, struct tool_call *out)
{
    if (strcmp(key, "name") == 0) {
        buffer_truncate(&out->name, 0);
        if (json_is_string(value))
            buffer_append(&out->name, json_string_value(value), json_string_length(value));
    } else if ((strcmp(key, "arguments") == 0 || strcmp(key, "parameters") == 0) && !json_is_null(value)) {
        buffer_truncate(&out->arguments, 0);
        if (!json_is_object(value))
            return json_is_string(value) && copy_json(&out->arguments, cursor_of(value), false);
        buffer_append(&out->arguments, spelling.at, n_left(spelling));
    }
    return true;
}

static bool read_json_call(struct cursor text, struct tool_call *out)
{
    if (!take_after_blanks(&text, "{"))
        return false;
    do {
        struct cursor spelling;
        json_t *key = take_json(&text, &spelling);
        json_t *value =
            json_is_string(key) && take_after_blanks(&text, ":") ? take_json(&text, &spelling) : NULL;
        bool is_valid = value && read_member(json_string_value(key), value, spelling, out);
        json_decref(key);
        json_decref(value);
        if (!is_valid)
            return false;
    } while (take_after_blanks(&text, ","));
    if (out->arguments.size_bytes == 0)
        buffer_append_string(&out->arguments, "{}");
    return take_after_blanks(&text, "}") && only_blanks_left(text);
}

/* Calls in XML */

static bool write_string(struct buffer *out, struct cursor text)
{
    json_t *string = json_stringn(text.at, n_left(text));
    if (!string)
        return false;
    json_dump_append(out, string, JSON_ENCODE_ANY);
    json_decref(string);
    return true;
}

/* Templates print a value as Python does, so models learn True, None and 'text'. JSON passes unchanged. */
static void python_to_json(struct buffer *out, struct cursor text)
{
    char quote = 0;
    while (text.at < text.end) {
        if (!quote && take(&text, "True")) {
            buffer_append_string(out, "true");
        } else if (!quote && take(&text, "False")) {
            buffer_append_string(out, "false");
        } else if (!quote && take(&text, "None")) {
            buffer_append_string(out, "null");
        } else if (quote && take(&text, "\\'")) {
            buffer_append_string(out, "'");
        } else if (quote && take(&text, "\\\\")) {
            buffer_append_string(out, "\\\\");
        } else if (quote && (take(&text, "\\\"") || (quote == '\'' && take(&text, "\"")))) {
            buffer_append_string(out, "\\\"");
        } else if (quote ? *text.at == quote : *text.at == '\'' || *text.at == '"') {
            quote = quote ? 0 : *text.at;
            text.at++;
            buffer_append_string(out, "\"");
        } else {
            buffer_append(out, text.at++, 1);
        }
    }
}

/* XML has no types, so the parameter's schema decides whether 7 is a number. */
static bool write_value(struct buffer *out, struct cursor text, int kinds)
{
    bool is_text = (kinds & MAY_BE_STRING) && !(kinds & MAY_BE_OTHER);
    struct cursor word = text;
    bool is_null = (take(&word, "null") || take(&word, "None")) && n_left(word) == 0;
    if (n_left(text) == 0 || (is_text && !(is_null && (kinds & MAY_BE_NULL))))
        return write_string(out, text);
    struct buffer json = {0};
    python_to_json(&json, text);
    bool is_json =
        !json.failed && copy_json(out, (struct cursor){json.data, json.data + json.size_bytes}, true);
    buffer_free(&json);
    return is_json || write_string(out, text);
}

/* A value is a CDATA section, or else text that may have a line break of the markup's on either side. */
static bool take_value(const struct call_format *format, struct cursor *text, struct cursor *value)
{
    struct cursor quoted = *text;
    if (take_after_blanks(&quoted, "<![CDATA[") && take_until(&quoted, "]]>", value) &&
        take_after_blanks(&quoted, format->value_close)) {
        *text = quoted;
        return true;
    }
    if (!take_until(text, format->value_close, value))
        return false;
    take(value, "\n");
    value->end -= n_left(*value) > 0 && value->end[-1] == '\n';
    return true;
}

static bool read_xml_call(const struct call_format *format, const json_t *signatures, struct cursor text,
                          struct tool_call *out)
{
    struct cursor name, key, value;
    if (!take_after_blanks(&text, format->name_open) || !take_until(&text, format->name_close, &name))
        return false;
    buffer_append(&out->name, name.at, n_left(name));
    const json_t *signature = json_object_getn(signatures, name.at, n_left(name));
    buffer_append_string(&out->arguments, "{");
    for (const char *separator = ""; take_after_blanks(&text, format->key_open); separator = ", ") {
        buffer_append_string(&out->arguments, separator);
        /* A key with NUL could not be read back from a later request. */
        if (!take_until(&text, format->name_close, &key) || memchr(key.at, '\0', n_left(key)) ||
            !take_value(format, &text, &value) || !write_string(&out->arguments, key))
            return false;
        buffer_append_string(&out->arguments, ": ");
        int kinds = (int)json_integer_value(json_object_getn(signature, key.at, n_left(key)));
        if (!write_value(&out->arguments, value, kinds))
            return false;
    }
    buffer_append_string(&out->arguments, "}");
    return take_after_blanks(&text, format->arguments_close) && only_blanks_left(text);
}

bool call_format_read(const struct call_format *format, const json_t *signatures, const char *text,
                      size_t size_bytes, struct tool_call *out)
{
    const struct cursor all = {text, text + size_bytes};
    bool is_call = format->is_json ? read_json_call(all, out) : read_xml_call(format, signatures, all, out);
    return is_call && out->name.size_bytes > 0;
}
