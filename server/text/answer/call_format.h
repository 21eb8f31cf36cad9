/* call_format: the ways in which models write a tool call, and how each is read. Any thread. */
#pragma once
#include "base/buffer.h"

#include <jansson.h>

struct tool_call {
    struct buffer name;
    struct buffer arguments; /* The text of a JSON object. */
};

struct call_format {
    const char *name;     /* vLLM's or SGLang's, for --tool-call-parser. */
    const char *signs[2]; /* A chat template of this format has both. */

    /* Around a call. Without `close` a call ends with its JSON object, and needs no `open` if it leads. */
    const char *open, *close;
    char first; /* What follows `open` and any blanks, or 0 for anything. */

    bool is_json;                         /* Else it is XML, and the rest applies. */
    const char *quote_open, *quote_close; /* Between these, `close` is ordinary text. */
    const char *name_open, *name_close;   /* Around the function's name. */
    const char *key_open, *value_close;   /* An argument is key_open, key, name_close, value, value_close. */
    const char *arguments_close;
};

extern const struct call_format call_format_hermes, call_format_llama3, call_format_minicpm,
    call_format_qwen_xml;

/* Whether this is all or part of one of the format's markers. */
bool call_format_has_marker(const struct call_format *format, const char *bytes, size_t size_bytes);

/* What reading a call needs to know of a request's `tools`: their names, and which parameters are strings.
 * It shares nothing with them. A new reference, or NULL when out of memory. */
json_t *call_signatures_new(const json_t *tools);

/* Reads what lies between `open` and `close` into an empty call. False if that is not a call. */
bool call_format_read(const struct call_format *format, const json_t *signatures, const char *text,
                      size_t size_bytes, struct tool_call *out);

void tool_call_free(struct tool_call *call);

static inline bool is_blank(char c)
{
    return c == ' ' || c == '\n' || c == '\t' || c == '\r';
}
