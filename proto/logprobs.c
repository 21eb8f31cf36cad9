#include "proto/logprobs.h"

#include "proto/json_write.h"

#include <string.h>

#define put json_write_literal

/* Part of a character is spelled in hexadecimal, as OpenAI does, because U+FFFD would give many tokens the
 * same key in top_logprobs. */
void api_write_token_name(struct buffer *out, const struct api_token *token)
{
    struct api_string piece = token->piece;
    if (!piece.bytes || piece.size_bytes == 0) {
        buffer_printf(out, "\"token_id:%d\"", token->id);
    } else if (utf8_is_valid(piece.bytes, piece.size_bytes)) {
        json_write_string(out, piece.bytes, piece.size_bytes);
    } else {
        put(out, "\"bytes:");
        for (size_t i = 0; i < piece.size_bytes; i++)
            buffer_printf(out, "\\\\x%02x", (unsigned char)piece.bytes[i]);
        put(out, "\"");
    }
}

/* Leaves the object open. */
static void write_chat_token(struct buffer *out, const struct api_token *token)
{
    put(out, "{\"token\":");
    api_write_token_name(out, token);
    put(out, ",\"logprob\":");
    json_write_logprob(out, token->logprob);
    put(out, ",\"bytes\":[");
    for (size_t i = 0; i < token->piece.size_bytes; i++) {
        if (i > 0)
            put(out, ",");
        json_write_integer(out, (unsigned char)token->piece.bytes[i]);
    }
    put(out, "]");
}

static void write_chat_logprob(struct buffer *out, const struct api_scored_token *scored)
{
    write_chat_token(out, &scored->token);
    put(out, ",\"top_logprobs\":[");
    for (int32_t i = 0; i < scored->n_top; i++) {
        if (i > 0)
            put(out, ",");
        write_chat_token(out, &scored->top[i]);
        put(out, "}");
    }
    put(out, "]}");
}

static bool same_name(const struct api_token *a, const struct api_token *b)
{
    return a->id == b->id || (a->piece.size_bytes > 0 && a->piece.size_bytes == b->piece.size_bytes &&
                              memcmp(a->piece.bytes, b->piece.bytes, a->piece.size_bytes) == 0);
}

/* The best tokens, then the chosen one. Of two that are spelled alike only the better gets the key. */
static void write_top_logprobs(struct buffer *out, const struct api_scored_token *scored)
{
    put(out, "{");
    for (int32_t i = 0; i <= scored->n_top; i++) {
        const struct api_token *token = i < scored->n_top ? &scored->top[i] : &scored->token;
        int32_t earlier = 0;
        while (earlier < i && !same_name(&scored->top[earlier], token))
            earlier++;
        if (earlier < i)
            continue;
        if (i > 0)
            put(out, ",");
        api_write_token_name(out, token);
        put(out, ":");
        json_write_logprob(out, token->logprob);
    }
    put(out, "}");
}

static struct buffer *next_item(struct api_logprobs *logprobs, enum api_logprobs_list list)
{
    json_write_separator(&logprobs->lists[list]);
    return &logprobs->lists[list];
}

void api_logprobs_add(struct api_logprobs *logprobs, enum api_kind kind,
                      const struct api_scored_token *scored)
{
    if (kind == API_CHAT) {
        write_chat_logprob(next_item(logprobs, API_TOKENS), scored);
        return;
    }
    if (kind == API_PACKED) {
        json_write_logprob(next_item(logprobs, API_TOKEN_LOGPROBS), scored->token.logprob);
        return;
    }
    api_write_token_name(next_item(logprobs, API_TOKENS), &scored->token);
    json_write_integer(next_item(logprobs, API_TEXT_OFFSETS), (int64_t)scored->text_offset);
    if (scored->unscored) {
        put(next_item(logprobs, API_TOKEN_LOGPROBS), "null");
        put(next_item(logprobs, API_TOP_LOGPROBS), "null");
    } else {
        json_write_logprob(next_item(logprobs, API_TOKEN_LOGPROBS), scored->token.logprob);
        write_top_logprobs(next_item(logprobs, API_TOP_LOGPROBS), scored);
    }
}

void api_logprobs_free(struct api_logprobs *logprobs)
{
    for (int list = 0; list < API_N_LISTS; list++)
        buffer_free(&logprobs->lists[list]);
}

static void write_ranked_token(struct buffer *out, const struct api_token *token, int32_t rank)
{
    buffer_printf(out, "\"%d\":{\"logprob\":", token->id);
    json_write_logprob(out, token->logprob);
    put(out, ",\"rank\":");
    if (rank > 0)
        json_write_integer(out, rank);
    else
        put(out, "null");
    put(out, ",\"decoded_token\":");
    api_write_token_name(out, token);
    put(out, "}");
}

void api_prompt_logprobs_add(struct buffer *list, const struct api_scored_token *scored)
{
    json_write_separator(list);
    if (scored->unscored) {
        put(list, "null");
        return;
    }
    int32_t rank = 0;
    for (int32_t i = 0; i < scored->n_top; i++)
        if (scored->top[i].id == scored->token.id)
            rank = i + 1;
    put(list, "{");
    write_ranked_token(list, &scored->token, rank);
    for (int32_t i = 0; i < scored->n_top; i++) {
        if (i + 1 != rank) {
            put(list, ",");
            write_ranked_token(list, &scored->top[i], i + 1);
        }
    }
    put(list, "}");
}
