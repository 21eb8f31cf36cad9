/* reply: what the server sends back, as JSON appended to a buffer. One thread at a time per reply.
 *
 * Output collects in a reply's choices as it is generated. A stream takes it out again with every chunk, and
 * a whole reply at the end; both are made from the same pieces, so they cannot differ. */
#pragma once
#include "base/buffer.h"
#include "proto/request.h"

struct api_token {
    int32_t id;
    struct api_string piece; /* Its raw bytes. Without a tokenizer NULL, and it is then named by its id. */
    float logprob;
};

/* A token, with the best ones for its position. */
struct api_scored_token {
    struct api_token token;
    struct api_token top[API_MAX_TOP_LOGPROBS];
    int32_t n_top;
    size_t text_offset; /* In characters. */
    bool unscored;      /* A prompt's first token has no logprob. */
};

enum api_logprobs_list { API_TOKENS, API_TOKEN_LOGPROBS, API_TOP_LOGPROBS, API_TEXT_OFFSETS, API_N_LISTS };

/* The items of JSON lists, without their brackets. Starts as {0}. */
struct api_logprobs {
    struct buffer lists[API_N_LISTS];
};

void api_logprobs_add(struct api_logprobs *logprobs, enum api_kind kind,
                      const struct api_scored_token *scored);

/* What has not been sent yet. */
struct api_choice {
    struct buffer text;
    struct buffer prompt_token_ids, token_ids; /* Items of JSON lists. */
    struct api_logprobs prompt_logprobs, logprobs;
    const char *finish_reason; /* NULL until it ends. */
    int32_t n_tokens;          /* Generated so far, sent or not. */
    bool started;              /* A chunk has been written. */
};

struct api_usage {
    int64_t n_prompt_tokens, n_cached_tokens, n_completion_tokens;
};

struct api_reply {
    enum api_kind kind;
    bool with_logprobs, with_token_ids;
    struct buffer head; /* How the reply and every chunk begin. */
    struct api_choice *choices;
    size_t n_choices;
    struct api_usage usage;
};

struct api_envelope {
    const char *id; /* Without its prefix. */
    const char *model;
    int64_t created_s;
};

/* Makes a choice for each of the request's prompts, which must have their tokens.
 * False when out of memory. Free the reply either way. */
bool api_reply_init(struct api_reply *reply, const struct api_request *request,
                    const struct api_envelope *envelope);
void api_reply_free(struct api_reply *reply);

/* Counts a generated token, and records its id if the reply has ids. */
void api_reply_add_token(struct api_reply *reply, size_t index, int32_t id);

/* Running out of memory at any earlier point shows in out->failed. */
void api_write_reply(struct buffer *out, const struct api_reply *reply);

/* Server-sent events. The first takes what a choice holds out of it. */
void api_write_chunk_event(struct buffer *out, struct api_reply *reply, size_t index);
void api_write_usage_event(struct buffer *out, const struct api_reply *reply);
void api_write_error_event(struct buffer *out, const struct api_error *err);
void api_write_done_event(struct buffer *out);

void api_write_error(struct buffer *out, const struct api_error *err);
void api_write_tokenized(struct buffer *out, const struct api_prompt *prompt, int32_t max_model_len);
void api_write_detokenized(struct buffer *out, struct api_string text);

struct api_model_card {
    const char *root; /* The folder or hub name that was asked for. */
    int64_t created_s;
    int32_t max_model_len;
    bool dummy_weights;
};

void api_write_model(struct buffer *out, const char *name, const struct api_model_card *card);
void api_write_models(struct buffer *out, const struct api_model *model, const struct api_model_card *card);
