/* dialect: one API's JSON for a request and its result. Each is a file or a folder in dialects/, and a row of
 * api_dialects[]. docs/internals/adding-a-dialect.md is the guide. No function here does I/O. */
#pragma once
#include "proto/result.h"

struct reader;

struct api_dialect {
    const char *path; /* Of its POST route. */

    /* Fills in the request from the body. Faults go to the reader. */
    void (*parse)(struct reader *reader, struct api_request *request);

    /* Optional. Runs once, while the request still has its document, and writes result->head. */
    void (*begin)(struct api_result *result);

    /* Appends one token to a choice's logprobs. Needed if parse() can set request->logprobs. */
    void (*add_logprobs)(struct api_logprobs *logprobs, const struct api_scored_token *scored);

    /* The body of a reply that is not streamed, from a complete result. */
    void (*write)(struct buffer *out, const struct api_result *result);

    /* The server-sent events for what the result has gained since the last call, which may be nothing. They
     * end the stream if the result is complete or `failure` is given, unless this sets
     * has_more_events. Needed, with events_size_bytes(), if parse() can set request->stream. */
    void (*write_events)(struct buffer *out, struct api_result *result, const struct api_error *failure);
    /* Roughly what write_events() would write now. Its own time must not grow with that. */
    size_t (*events_size_bytes)(const struct api_result *result, bool has_failed);
    size_t stream_state_bytes; /* The size of result->stream_state. */
    const char *keep_alive;    /* What a silent stream is sent. NULL for a comment. */

    /* The body of a refusal. */
    void (*write_error)(struct buffer *out, const struct api_error *err);
};

extern const struct api_dialect api_chat, api_responses, api_messages, api_count_tokens, api_completions,
    api_packed, api_tokenize, api_detokenize;
extern const struct api_dialect *const api_dialects[]; /* Ends with NULL. */

const struct api_dialect *api_dialect_find(const char *path); /* Or NULL. */

/* Parsing rewrites `body`, which is not needed afterwards. Free the request whether or not it fails. */
int api_request_parse(struct api_request *out, const struct api_dialect *dialect, char *body,
                      size_t size_bytes, const struct api_model *model, struct api_error *err);
