#include "proto/reply.h"

#include "proto/json_write.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define put json_write_literal

static void append(struct buffer *out, const struct buffer *piece)
{
    buffer_append(out, piece->data, piece->size_bytes);
    out->failed |= piece->failed;
}

static void add_integer(struct buffer *list, int64_t value)
{
    json_write_separator(list);
    json_write_integer(list, value);
}

static void add_token_ids(struct buffer *list, const struct api_prompt *prompt)
{
    for (size_t i = 0; i < prompt->n_tokens; i++)
        add_integer(list, prompt->tokens[i]);
}

/* Logprobs */

/* Part of a character is spelled in hexadecimal, as OpenAI does, because U+FFFD would give many tokens the
 * same key in top_logprobs. */
static void write_token_name(struct buffer *out, const struct api_token *token)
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
    write_token_name(out, token);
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
        write_token_name(out, token);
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
    write_token_name(next_item(logprobs, API_TOKENS), &scored->token);
    json_write_integer(next_item(logprobs, API_TEXT_OFFSETS), (int64_t)scored->text_offset);
    if (scored->unscored) {
        put(next_item(logprobs, API_TOKEN_LOGPROBS), "null");
        put(next_item(logprobs, API_TOP_LOGPROBS), "null");
    } else {
        json_write_logprob(next_item(logprobs, API_TOKEN_LOGPROBS), scored->token.logprob);
        write_top_logprobs(next_item(logprobs, API_TOP_LOGPROBS), scored);
    }
}

static void free_logprobs(struct api_logprobs *logprobs)
{
    for (int list = 0; list < API_N_LISTS; list++)
        buffer_free(&logprobs->lists[list]);
}

static void write_logprobs(struct buffer *out, const struct api_reply *reply, const struct api_choice *choice)
{
    static const char *const openings[API_N_LISTS] = {
        [API_TOKENS] = "{\"tokens\":[",
        [API_TOKEN_LOGPROBS] = "],\"token_logprobs\":[",
        [API_TOP_LOGPROBS] = "],\"top_logprobs\":[",
        [API_TEXT_OFFSETS] = "],\"text_offset\":[",
    };
    if (!reply->with_logprobs) {
        put(out, "null");
    } else if (reply->kind == API_CHAT) {
        put(out, "{\"content\":[");
        append(out, &choice->logprobs.lists[API_TOKENS]);
        put(out, "],\"refusal\":null}");
    } else {
        for (int list = 0; list < API_N_LISTS; list++) {
            const struct buffer *prompt = &choice->prompt_logprobs.lists[list];
            const struct buffer *generated = &choice->logprobs.lists[list];
            buffer_append_string(out, openings[list]);
            append(out, prompt);
            if (prompt->size_bytes > 0 && generated->size_bytes > 0)
                put(out, ",");
            append(out, generated);
        }
        put(out, "]}");
    }
}

/* Generated replies */

bool api_reply_init(struct api_reply *reply, const struct api_request *request,
                    const struct api_envelope *envelope)
{
    *reply = (struct api_reply){
        .kind = request->kind,
        .with_logprobs = request->logprobs,
        .with_token_ids = request->return_token_ids || request->kind == API_PACKED,
        .choices = calloc(request->n_prompts, sizeof *reply->choices),
    };
    if (!reply->choices)
        return false;
    reply->n_choices = request->n_prompts;
    for (size_t i = 0; i < request->n_prompts; i++) {
        reply->usage.n_prompt_tokens += (int64_t)request->prompts[i].n_tokens;
        if (request->return_token_ids && request->kind != API_PACKED)
            add_token_ids(&reply->choices[i].prompt_token_ids, &request->prompts[i]);
    }

    bool is_chat = request->kind == API_CHAT;
    const char *object = !is_chat          ? "text_completion"
                         : request->stream ? "chat.completion.chunk"
                                           : "chat.completion";
    buffer_printf(&reply->head, "{\"id\":\"%s-%s\",\"object\":\"%s\",\"created\":%" PRId64 ",\"model\":",
                  is_chat ? "chatcmpl" : "cmpl", envelope->id, object, envelope->created_s);
    json_write_c_string(&reply->head, envelope->model);
    return !reply->head.failed;
}

void api_reply_free(struct api_reply *reply)
{
    for (size_t i = 0; i < reply->n_choices; i++) {
        struct api_choice *choice = &reply->choices[i];
        buffer_free(&choice->text);
        buffer_free(&choice->prompt_token_ids);
        buffer_free(&choice->token_ids);
        free_logprobs(&choice->prompt_logprobs);
        free_logprobs(&choice->logprobs);
    }
    free(reply->choices);
    buffer_free(&reply->head);
    *reply = (struct api_reply){0};
}

void api_reply_add_token(struct api_reply *reply, size_t index, int32_t id)
{
    reply->usage.n_completion_tokens++;
    reply->choices[index].n_tokens++;
    if (reply->with_token_ids)
        add_integer(&reply->choices[index].token_ids, id);
}

static void write_prompt_token_ids(struct buffer *out, const struct api_choice *choice)
{
    out->failed |= choice->prompt_token_ids.failed;
    if (choice->prompt_token_ids.size_bytes == 0)
        return;
    put(out, ",\"prompt_token_ids\":[");
    append(out, &choice->prompt_token_ids);
    put(out, "]");
}

static void write_choice(struct buffer *out, const struct api_reply *reply, size_t index, bool is_chunk)
{
    const struct api_choice *choice = &reply->choices[index];
    put(out, "{\"index\":");
    json_write_integer(out, (int64_t)index);
    if (reply->kind != API_CHAT)
        put(out, ",\"text\":");
    else if (!is_chunk)
        put(out, ",\"message\":{\"role\":\"assistant\",\"refusal\":null,\"content\":");
    else if (!choice->started)
        put(out, ",\"delta\":{\"role\":\"assistant\",\"content\":");
    else
        put(out, ",\"delta\":{\"content\":");
    json_write_string(out, choice->text.data, choice->text.size_bytes);
    out->failed |= choice->text.failed;
    if (reply->kind == API_CHAT)
        put(out, "}");
    else
        write_prompt_token_ids(out, choice);
    if (reply->with_token_ids) {
        put(out, ",\"token_ids\":[");
        append(out, &choice->token_ids);
        put(out, "]");
    }
    put(out, ",\"logprobs\":");
    write_logprobs(out, reply, choice);
    put(out, ",\"finish_reason\":");
    json_write_c_string(out, choice->finish_reason);
    put(out, "}");
}

/* Up to the end of `choices`. As in vLLM, a chat has its prompt's ids beside them, not in one. */
static void write_choices(struct buffer *out, const struct api_reply *reply, size_t first, size_t n_choices,
                          bool is_chunk)
{
    append(out, &reply->head);
    if (reply->kind == API_CHAT && n_choices > 0)
        write_prompt_token_ids(out, &reply->choices[first]);
    put(out, ",\"choices\":[");
    for (size_t i = first; i < first + n_choices; i++) {
        if (i > first)
            put(out, ",");
        write_choice(out, reply, i, is_chunk);
    }
    put(out, "]");
}

/* Closes the reply. */
static void write_usage(struct buffer *out, const struct api_usage *usage)
{
    buffer_printf(out,
                  ",\"usage\":{\"prompt_tokens\":%" PRId64 ",\"completion_tokens\":%" PRId64
                  ",\"total_tokens\":%" PRId64 ",\"prompt_tokens_details\":{\"cached_tokens\":%" PRId64 "}}}",
                  usage->n_prompt_tokens, usage->n_completion_tokens,
                  usage->n_prompt_tokens + usage->n_completion_tokens, usage->n_cached_tokens);
}

static void write_packed(struct buffer *out, const struct api_reply *reply)
{
    const struct api_choice *choices = reply->choices;
    for (size_t i = 0; i < reply->n_choices; i++) {
        buffer_append_string(out, i == 0 ? "{\"tokens\":[" : ",");
        append(out, &choices[i].token_ids);
    }
    int64_t n_tokens = 0;
    for (size_t i = 0; i < reply->n_choices; i++) {
        buffer_append_string(out, i == 0 ? "],\"cu_seqlens\":[0," : ",");
        json_write_integer(out, n_tokens += choices[i].n_tokens);
    }
    for (size_t i = 0; i < reply->n_choices; i++) {
        buffer_append_string(out, i == 0 ? "],\"logprobs\":[" : ",");
        append(out, &choices[i].logprobs.lists[API_TOKEN_LOGPROBS]);
    }
    for (size_t i = 0; i < reply->n_choices; i++) {
        buffer_append_string(out, i == 0 ? "],\"finish_reasons\":[" : ",");
        json_write_c_string(out, choices[i].finish_reason);
    }
    put(out, "]");
}

void api_write_reply(struct buffer *out, const struct api_reply *reply)
{
    if (reply->kind == API_PACKED)
        write_packed(out, reply);
    else
        write_choices(out, reply, 0, reply->n_choices, false);
    write_usage(out, &reply->usage);
}

/* Events */

void api_write_chunk_event(struct buffer *out, struct api_reply *reply, size_t index)
{
    put(out, "data: ");
    write_choices(out, reply, index, 1, true);
    put(out, "}\n\n");

    struct api_choice *choice = &reply->choices[index];
    if (!choice->started) {
        buffer_free(&choice->prompt_token_ids);
        free_logprobs(&choice->prompt_logprobs);
        choice->started = true;
    }
    buffer_truncate(&choice->text, 0);
    buffer_truncate(&choice->token_ids, 0);
    for (int list = 0; list < API_N_LISTS; list++)
        buffer_truncate(&choice->logprobs.lists[list], 0);
}

void api_write_usage_event(struct buffer *out, const struct api_reply *reply)
{
    put(out, "data: ");
    write_choices(out, reply, 0, 0, true);
    write_usage(out, &reply->usage);
    put(out, "\n\n");
}

void api_write_error_event(struct buffer *out, const struct api_error *err)
{
    put(out, "data: ");
    api_write_error(out, err);
    put(out, "\n\n");
}

void api_write_done_event(struct buffer *out)
{
    put(out, "data: [DONE]\n\n");
}

/* Other replies */

void api_write_error(struct buffer *out, const struct api_error *err)
{
    put(out, "{\"error\":{\"message\":");
    json_write_c_string(out, err->message);
    put(out, ",\"type\":");
    json_write_c_string(out, err->status >= HTTP_INTERNAL_ERROR      ? "server_error"
                             : err->status == HTTP_TOO_MANY_REQUESTS ? "rate_limit_error"
                                                                     : "invalid_request_error");
    put(out, ",\"param\":");
    json_write_c_string(out, err->param);
    put(out, ",\"code\":");
    json_write_c_string(out, err->code);
    put(out, "}}");
}

void api_write_tokenized(struct buffer *out, const struct api_prompt *prompt, int32_t max_model_len)
{
    buffer_printf(out, "{\"count\":%zu,\"max_model_len\":%d,\"tokens\":[", prompt->n_tokens, max_model_len);
    struct buffer ids = {0};
    add_token_ids(&ids, prompt);
    append(out, &ids);
    buffer_free(&ids);
    put(out, "]}");
}

void api_write_detokenized(struct buffer *out, struct api_string text)
{
    put(out, "{\"prompt\":");
    json_write_string(out, text.bytes, text.size_bytes);
    put(out, "}");
}

void api_write_model(struct buffer *out, const char *name, const struct api_model_card *card)
{
    put(out, "{\"id\":");
    json_write_c_string(out, name);
    put(out, ",\"object\":\"model\",\"owned_by\":\"skimd\",\"root\":");
    json_write_c_string(out, card->root);
    buffer_printf(out, ",\"created\":%" PRId64 ",\"max_model_len\":%d,\"dummy_weights\":%s}", card->created_s,
                  card->max_model_len, card->dummy_weights ? "true" : "false");
}

void api_write_models(struct buffer *out, const struct api_model *model, const struct api_model_card *card)
{
    put(out, "{\"object\":\"list\",\"data\":[");
    for (size_t i = 0; i < model->n_names; i++) {
        if (i > 0)
            put(out, ",");
        api_write_model(out, model->names[i], card);
    }
    put(out, "]}");
}
