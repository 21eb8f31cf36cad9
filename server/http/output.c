#include "server/http/output.h"

#include "base/macros.h"
#include "server/http/prompts.h"

#include <stdlib.h>
#include <string.h>

static size_t count_characters(const struct buffer *text)
{
    size_t n = 0;
    for (size_t i = 0; i < text->size_bytes; i++)
        n += ((unsigned char)text->data[i] & 0xc0) != 0x80;
    return n;
}

/* A special token takes up room only if the text spells it: a BOS that encoding added does not. */
static void locate_prompt_tokens(struct output *output, const struct api_prompt *prompt,
                                 const struct buffer *text)
{
    struct buffer *piece = &output->piece;
    struct detokenizer detokenizer;
    detokenizer_init(&detokenizer, output->tokenizer, (struct detokenizer_options){0});
    size_t at = 0, n_characters = 0;
    for (size_t i = 0; i < prompt->n_tokens; i++) {
        output->prompt_offsets[i] = MIN(n_characters, output->n_characters);
        struct token token = tokenizer_token(output->tokenizer, prompt->tokens[i]);
        if (token.special && (at + token.size_bytes > text->size_bytes ||
                              memcmp(text->data + at, token.bytes, token.size_bytes) != 0))
            continue;
        detokenizer_push(&detokenizer, prompt->tokens[i], piece);
        at += piece->size_bytes;
        n_characters += count_characters(piece);
        buffer_truncate(piece, 0);
    }
}

bool output_init(struct output *output, const struct tokenizer *tokenizer, const struct api_request *request,
                 struct api_reply *reply, size_t index)
{
    *output = (struct output){.tokenizer = tokenizer, .request = request, .reply = reply, .index = index};
    const struct api_prompt *prompt = &request->prompts[index];
    if (request->echo && request->logprobs &&
        !(output->prompt_offsets = calloc(prompt->n_tokens, sizeof *output->prompt_offsets)))
        return false;
    if (!tokenizer)
        return true;

    if (request->echo) {
        struct buffer *text = &reply->choices[index].text;
        prompt_decode(tokenizer, prompt, request->skip_special_tokens, text);
        output->n_characters = count_characters(text);
        if (request->logprobs)
            locate_prompt_tokens(output, prompt, text);
    }
    const struct detokenizer_options options = {
        .skip_special = request->skip_special_tokens,
        .continues_prompt = request->kind != API_CHAT,
    };
    detokenizer_init(&output->detokenizer, tokenizer, options);
    struct stop_string stops[API_MAX_STOPS];
    for (size_t i = 0; i < request->n_stops; i++)
        stops[i] = (struct stop_string){request->stops[i].bytes, request->stops[i].size_bytes};
    output->stops = stop_matcher_new(stops, request->n_stops);
    return output->stops != NULL;
}

void output_free(struct output *output)
{
    stop_matcher_free(output->stops);
    buffer_free(&output->piece);
    free(output->prompt_offsets);
}

/* Logprobs */

static struct api_token describe(const struct output *output, int32_t id, float logprob)
{
    struct token token = output->tokenizer ? tokenizer_token(output->tokenizer, id) : (struct token){0};
    return (struct api_token){.id = id, .piece = {token.bytes, token.size_bytes}, .logprob = logprob};
}

static void add_logprobs(const struct output *output, struct api_logprobs *logprobs,
                         const struct scored_tokens *tokens, int32_t index, size_t text_offset)
{
    struct api_scored_token scored = {
        .token = describe(output, tokens->tokens[index], tokens->logprobs[index]),
        .text_offset = text_offset,
    };
    int32_t n_top = output->request->n_top_logprobs;
    for (int32_t i = 0; i < n_top; i++) {
        struct top_logprob top = tokens->top[(size_t)index * n_top + i];
        if (top.token >= 0)
            scored.top[scored.n_top++] = describe(output, top.token, top.logprob);
    }
    api_logprobs_add(logprobs, output->request->kind, &scored);
}

void output_score_prompt(const struct output *output, const struct scored_tokens *prompt)
{
    struct api_logprobs *logprobs = &output->reply->choices[output->index].prompt_logprobs;
    const struct api_scored_token first = {
        .token = describe(output, output->request->prompts[output->index].tokens[0], 0),
        .unscored = true,
    };
    api_logprobs_add(logprobs, output->request->kind, &first);
    for (int32_t i = 0; i < prompt->n_tokens; i++)
        add_logprobs(output, logprobs, prompt, i, output->prompt_offsets[i + 1]);
}

/* Text */

/* Passes the latest piece on, and returns whether a stop string has matched. */
static bool add_piece(struct output *output, struct buffer *text)
{
    struct buffer *piece = &output->piece;
    output->n_characters += count_characters(piece);
    bool stopped =
        piece->size_bytes > 0 && stop_matcher_push(output->stops, piece->data, piece->size_bytes, text);
    text->failed |= piece->failed;
    buffer_truncate(piece, 0);
    return stopped;
}

enum finish_reason output_add_tokens(struct output *output, const struct scored_tokens *tokens,
                                     enum finish_reason finish)
{
    struct api_choice *choice = &output->reply->choices[output->index];
    for (int32_t i = 0; i < tokens->n_tokens; i++) {
        api_reply_add_token(output->reply, output->index, tokens->tokens[i]);
        if (output->request->logprobs)
            add_logprobs(output, &choice->logprobs, tokens, i, output->n_characters);
        bool is_end_token = finish == FINISH_STOP && i == tokens->n_tokens - 1;
        if (!output->tokenizer || is_end_token)
            continue;
        detokenizer_push(&output->detokenizer, tokens->tokens[i], &output->piece);
        if (add_piece(output, &choice->text))
            return FINISH_STOP;
    }
    if (output->tokenizer && finish != FINISH_NONE) {
        detokenizer_finish(&output->detokenizer, &output->piece);
        if (add_piece(output, &choice->text))
            return FINISH_STOP;
        stop_matcher_finish(output->stops, &choice->text);
    }
    return finish;
}
