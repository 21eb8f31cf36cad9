/* output: turns the tokens of one prompt's answer into the text and logprobs of its choice in a reply.
 * One thread at a time, except as noted. */
#pragma once
#include "proto/reply.h"
#include "server/engine/engine.h"
#include "server/text/detokenizer.h"
#include "server/text/stop_matcher.h"

struct output { /* The fields are private. */
    const struct tokenizer *tokenizer;
    const struct api_request *request;
    struct api_reply *reply;
    size_t index;
    struct detokenizer detokenizer;
    struct stop_matcher *stops;
    struct buffer piece;    /* The text of the latest token. */
    size_t n_characters;    /* Of the choice's text so far, with what the matcher holds back. */
    size_t *prompt_offsets; /* With echo and logprobs: where each of the prompt's tokens starts. */
};

/* Starts choice `index`, with the prompt's text if it is to be echoed. The tokenizer may be NULL.
 * False when out of memory. Free the output either way. */
bool output_init(struct output *output, const struct tokenizer *tokenizer, const struct api_request *request,
                 struct api_reply *reply, size_t index);
void output_free(struct output *output);

/* Returns why the answer has ended, if it has. Tokens past a stop string are dropped. */
enum finish_reason output_add_tokens(struct output *output, const struct scored_tokens *tokens,
                                     enum finish_reason finish);

/* Writes the choice's prompt_logprobs and nothing else, so a worker may run it beside output_add_tokens(). */
void output_score_prompt(const struct output *output, const struct scored_tokens *prompt);
