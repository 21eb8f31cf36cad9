/* The input is a body, which is sent to every route. What is accepted must be fit for the device, and a
 * refusal must be a client's error in valid JSON. */
#include "proto/reply.h"
#include "tests/fuzz/fuzz.h"

#include <assert.h>
#include <math.h>

enum { VOCAB_SIZE = 1000 };

static void check_ids(const int32_t *ids, size_t n_ids)
{
    for (size_t i = 0; i < n_ids; i++)
        assert(ids[i] >= 0 && ids[i] < VOCAB_SIZE);
}

static void check_request(const struct api_request *request)
{
    assert(request->n_prompts >= 1 && request->n_prompts <= API_MAX_PROMPTS);
    for (size_t i = 0; i < request->n_prompts; i++) {
        check_ids(request->prompts[i].tokens, request->prompts[i].n_tokens);
        assert(request->prompts[i].max_tokens >= 0);
    }
    check_ids(request->stop_tokens, request->n_stop_tokens);
    assert(request->n_stops <= API_MAX_STOPS && request->n_stop_tokens <= API_MAX_STOP_TOKENS);
    assert(request->n_top_logprobs >= 0 && request->n_top_logprobs <= API_MAX_TOP_LOGPROBS);
    const struct api_sampling *s = &request->sampling;
    assert(s->temperature >= 0 && s->top_p >= 0 && s->min_p >= 0 && s->top_k >= 0);
    assert(isfinite(s->temperature + s->repetition_penalty + s->frequency_penalty + s->presence_penalty));
}

static void check_refusal(const struct api_error *err)
{
    assert(err->status == HTTP_BAD_REQUEST || err->status == HTTP_NOT_FOUND);
    struct buffer reply = {0};
    api_write_error(&reply, err);
    json_t *json = json_loadb(reply.data, reply.size_bytes, JSON_ALLOW_NUL, NULL);
    assert(json);
    json_decref(json);
    buffer_free(&reply);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size_bytes)
{
    const struct api_model model = {
        .names = (const char *const[]){"m"},
        .n_names = 1,
        .vocab_size = VOCAB_SIZE,
        .defaults = {.temperature = 1, .top_p = 1, .repetition_penalty = 1},
    };
    for (enum api_kind kind = API_CHAT; kind <= API_DETOKENIZE; kind++) {
        struct buffer body = {0};
        buffer_append(&body, data, size_bytes);
        struct api_request request;
        struct api_error err;
        int rc = api_request_parse(&request, kind, body.data, body.size_bytes, &model, &err);
        buffer_free(&body);
        if (rc < 0)
            check_refusal(&err);
        else
            check_request(&request);
        api_request_free(&request);
    }
    return 0;
}
