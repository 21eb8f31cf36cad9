#include "server/http/prompts.h"

#include "server/text/detokenizer.h"

#include <errno.h>

enum { MAX_PROMPT_LOGPROBS = 1 << 24 }; /* Each is some 25 bytes of the reply. */

static int refuse(const struct api_request *request, const struct error *cause, struct api_error *err)
{
    if (cause->code == ENOMEM)
        return api_out_of_memory(err);
    return api_invalid(err, request->prompt_field, "%s", cause->message);
}

static bool generates(const struct api_request *request)
{
    return request->kind != API_TOKENIZE && request->kind != API_DETOKENIZE;
}

/* LiteLLM looks for the message's first words. */
static int refuse_length(const struct api_request *request, size_t max_len, size_t n_tokens,
                         const char *remark, struct api_error *err)
{
    return api_fail(err, HTTP_BAD_REQUEST, request->prompt_field, "context_length_exceeded",
                    "this model's maximum context length is %zu tokens, and the prompt has %zu%s", max_len,
                    n_tokens, remark);
}

/* A prompt that is too long is counted up to twice the context, so that a client knows how much to cut. */
static int encode_text(const struct service *service, const struct api_request *request,
                       struct tokenizer_input text, struct api_prompt *prompt, struct api_error *err)
{
    size_t max_len = (size_t)engine_limits(service->engine)->max_model_len;
    text.max_ids = generates(request) ? 2 * max_len : 0;
    struct error cause;
    int rc = tokenizer_encode(service->tokenizer, &text, &prompt->tokens, &prompt->n_tokens, &cause);
    if (rc == -E2BIG)
        return refuse_length(request, max_len, text.max_ids + 1, " or more", err);
    return rc < 0 ? refuse(request, &cause, err) : 0;
}

static int encode_messages(const struct service *service, struct api_request *request, struct api_error *err)
{
    if (!service->template)
        return api_invalid(
            err, "messages",
            "this model has no chat template; use /v1/completions, or start the server with --chat-template");
    const struct chat_input input = {
        .messages = request->messages,
        .tools = request->tools,
        .variables = request->template_variables,
        .add_generation_prompt = request->add_generation_prompt,
    };
    struct chat_prompt chat;
    struct error cause;
    if (chat_template_render(service->template, &input, &chat, &cause) < 0)
        return refuse(request, &cause, err);
    const struct tokenizer_input text = {
        .text = chat.text,
        .size_bytes = chat.size_bytes,
        .framing = request->add_special_tokens ? TOKENIZER_FRAME_CHAT : TOKENIZER_FRAME_NONE,
        .plain_spans = chat.client_spans,
        .n_plain_spans = chat.n_client_spans,
    };
    int rc = encode_text(service, request, text, request->prompts, err);
    chat_prompt_free(&chat);
    return rc;
}

static int encode(const struct service *service, struct api_request *request, struct api_prompt *prompt,
                  struct api_error *err)
{
    if (!service->tokenizer && (!prompt->tokens || request->kind == API_DETOKENIZE))
        return api_invalid(err, request->prompt_field,
                           "this model has no tokenizer.json, so it serves token ids only, on "
                           "/v1/completions and /v1/packed");
    if (prompt->tokens)
        return 0;
    if (request->messages)
        return encode_messages(service, request, err);
    const struct tokenizer_input text = {
        .text = prompt->text.bytes,
        .size_bytes = prompt->text.size_bytes,
        .framing = request->add_special_tokens ? TOKENIZER_FRAME_FULL : TOKENIZER_FRAME_NONE,
    };
    return encode_text(service, request, text, prompt, err);
}

/* A prompt may fill the whole context only to be echoed. */
static int check_length(const struct service *service, const struct api_request *request,
                        const struct api_prompt *prompt, struct api_error *err)
{
    size_t max_len = (size_t)engine_limits(service->engine)->max_model_len;
    if (prompt->n_tokens == 0)
        return api_invalid(err, request->prompt_field, "%s is empty; it needs at least one token",
                           request->prompt_field);
    if (prompt->n_tokens > max_len || (prompt->n_tokens == max_len && !request->echo))
        return refuse_length(request, max_len, prompt->n_tokens,
                             prompt->n_tokens == max_len ? ", which leaves none for the answer" : "", err);
    return 0;
}

int prompts_encode(const struct service *service, struct api_request *request, struct api_error *err)
{
    if (request->n_stops > 0 && !service->tokenizer)
        return api_invalid(
            err, "stop",
            "this model has no tokenizer.json, so stop strings cannot match; use stop_token_ids");
    size_t n_logprobs = 0;
    for (size_t i = 0; i < request->n_prompts; i++) {
        struct api_prompt *prompt = &request->prompts[i];
        if (encode(service, request, prompt, err) < 0 ||
            (generates(request) && check_length(service, request, prompt, err) < 0))
            return -1;
        n_logprobs += prompt->n_tokens * (size_t)(request->n_top_logprobs + 1);
    }
    if (request->echo && request->logprobs && n_logprobs > MAX_PROMPT_LOGPROBS)
        return api_invalid(
            err, "logprobs",
            "echo would return %zu logprobs, and the limit is %d; ask for fewer or send fewer prompts",
            n_logprobs, MAX_PROMPT_LOGPROBS);
    return 0;
}

void prompt_decode(const struct tokenizer *tokenizer, const struct api_prompt *prompt, bool skip_special,
                   struct buffer *out)
{
    if (prompt->text.bytes) {
        buffer_append(out, prompt->text.bytes, prompt->text.size_bytes);
        return;
    }
    struct detokenizer detokenizer;
    detokenizer_init(&detokenizer, tokenizer, (struct detokenizer_options){.skip_special = skip_special});
    for (size_t i = 0; i < prompt->n_tokens; i++)
        detokenizer_push(&detokenizer, prompt->tokens[i], out);
    detokenizer_finish(&detokenizer, out);
}
