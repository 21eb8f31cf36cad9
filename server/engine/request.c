#include "server/engine/request.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static int check_tokens(const int32_t *tokens, int32_t n_tokens, const char *name, int32_t vocab_size,
                        struct error *err)
{
    for (int32_t i = 0; i < n_tokens; i++)
        if (tokens[i] < 0 || tokens[i] >= vocab_size)
            return error_set(err, EINVAL, "token %d of %s is %d, but ids run from 0 to %d", i, name,
                             tokens[i], vocab_size - 1);
    return 0;
}

static int check_params(const struct request_params *params, int32_t max_model_len, int32_t vocab_size,
                        struct error *err)
{
    if (params->n_prompt < 1)
        return error_set(err, EINVAL, "the prompt is empty");
    if (params->n_prompt > max_model_len)
        return error_set(err, EMSGSIZE,
                         "this model's maximum context length is %d tokens, but the prompt has %d",
                         max_model_len, params->n_prompt);
    if (params->max_tokens < 0)
        return error_set(err, EINVAL, "max_tokens is negative");
    if (params->n_top_logprobs < 0 || params->n_top_logprobs > MAX_TOP_LOGPROBS)
        return error_set(err, EINVAL, "the number of top logprobs must be 0 to %d", MAX_TOP_LOGPROBS);
    if (check_tokens(params->prompt, params->n_prompt, "the prompt", vocab_size, err))
        return error_status(err);
    return check_tokens(params->stop_tokens, params->n_stop_tokens, "the stop tokens", vocab_size, err);
}

static int compare_tokens(const void *a, const void *b)
{
    return *(const int32_t *)a - *(const int32_t *)b;
}

/* Never NULL for an empty array. */
static void *new_array(size_t n_elements, size_t element_size_bytes)
{
    return malloc(MAX(n_elements, 1) * element_size_bytes);
}

int request_new(struct request **out, const struct request_params *params, const struct engine_limits *limits,
                int32_t vocab_size, struct error *err)
{
    if (check_params(params, limits->max_model_len, vocab_size, err))
        return error_status(err);
    struct request *request = malloc(sizeof(*request));
    if (!request)
        return error_set(err, ENOMEM, "out of memory for a request");

    int32_t n_prompt = params->n_prompt;
    int32_t max_len = n_prompt + MIN(params->max_tokens, limits->max_model_len - n_prompt);
    int32_t first_scored = params->score_prompt ? 1 : n_prompt;
    int32_t n_keys = limits->no_prefix_caching ? 0 : n_prompt / PAGE_TOKENS;
    size_t n_scored = (size_t)(max_len - first_scored);
    *request = (struct request){
        .user = params->user,
        .sampling = params->sampling,
        .n_prompt = n_prompt,
        .max_len = max_len,
        .first_scored = first_scored,
        .n_top_logprobs = params->n_top_logprobs,
        .stop_tokens = new_array((size_t)params->n_stop_tokens, sizeof(int32_t)),
        .n_stop_tokens = params->n_stop_tokens,
        .keys = new_array((size_t)n_keys, sizeof(struct page_key)),
        .n_keys = n_keys,
        .tokens = new_array((size_t)max_len, sizeof(int32_t)),
        .logprobs = new_array(n_scored, sizeof(float)),
        .top = new_array(n_scored * (size_t)params->n_top_logprobs, sizeof(struct top_logprob)),
        .n_tokens = n_prompt,
        .n_reported = first_scored,
        .pages = new_array((size_t)CEIL_DIV(max_len, PAGE_TOKENS), sizeof(int32_t)),
    };
    if (!request->stop_tokens || !request->keys || !request->tokens || !request->logprobs || !request->top ||
        !request->pages) {
        error_format(err, ENOMEM, "out of memory for a request of %d tokens", max_len);
        goto free_request;
    }
    if (page_keys_compute(request->keys, params->prompt, n_keys, params->cache_salt, err))
        goto free_request;
    memcpy(request->tokens, params->prompt, (size_t)n_prompt * sizeof(int32_t));
    for (int32_t i = 0; i < params->n_stop_tokens; i++)
        request->stop_tokens[i] = params->stop_tokens[i];
    qsort(request->stop_tokens, (size_t)request->n_stop_tokens, sizeof(int32_t), compare_tokens);
    *out = request;
    return 0;

free_request:
    request_free(request);
    return error_status(err);
}

void request_free(struct request *request)
{
    free(request->stop_tokens);
    free(request->keys);
    free(request->tokens);
    free(request->logprobs);
    free(request->top);
    free(request->pages);
    free(request);
}

bool request_stops_at(const struct request *request, int32_t token)
{
    return bsearch(&token, request->stop_tokens, (size_t)request->n_stop_tokens, sizeof(token),
                   compare_tokens);
}

static struct top_logprob *top_of(const struct request *request, int32_t index)
{
    return request->top + (size_t)(index - request->first_scored) * (size_t)request->n_top_logprobs;
}

void request_score(struct request *request, int32_t index, const struct sample_result *result)
{
    request->logprobs[index - request->first_scored] = result->logprob;
    struct top_logprob *top = top_of(request, index);
    for (int32_t i = 0; i < request->n_top_logprobs; i++)
        top[i] = (struct top_logprob){result->top_tokens[i], result->top_logprobs[i]};
}

static struct scored_tokens scored_range(const struct request *request, int32_t begin, int32_t end)
{
    return (struct scored_tokens){
        .n_tokens = end - begin,
        .tokens = request->tokens + begin,
        .logprobs = request->logprobs + (begin - request->first_scored),
        .top = top_of(request, begin),
    };
}

struct request_update request_take_update(struct request *request)
{
    struct request_update update = {
        .request = request,
        .user = request->user,
        .n_prefilled_tokens = request->n_prompt,
        .output = scored_range(request, MAX(request->n_reported, request->n_prompt), request->n_tokens),
        .finish = request->finish,
        .error = request->error,
        .n_cached_tokens = request->n_cached_tokens,
        .submitted_ns = request->submitted_ns,
        .scheduled_ns = request->scheduled_ns,
        .first_token_ns = request->first_token_ns,
        .updated_ns = request->updated_ns,
    };
    if (request->n_reported < request->n_prompt && request->finish != FINISH_ERROR)
        update.prompt = scored_range(request, request->n_reported, request->n_prompt);
    request->n_reported = request->n_tokens;
    return update;
}
