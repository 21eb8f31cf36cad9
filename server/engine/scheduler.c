/* The life of a request, from the queue through its results to its end. planner.c decides what runs. */
#include "server/engine/books.h"

#include <assert.h>
#include <stdlib.h>

struct scheduler *scheduler_new(const struct engine_limits *limits)
{
    int32_t n_pages = (int32_t)(limits->kv_cache_tokens / PAGE_TOKENS);
    assert(n_pages >= CEIL_DIV(limits->max_model_len, PAGE_TOKENS));
    assert(limits->max_num_batched_tokens >= PAGE_TOKENS);

    struct scheduler *scheduler =
        calloc(1, sizeof(*scheduler) + (size_t)limits->max_num_seqs * sizeof(int32_t));
    if (!scheduler)
        return NULL;
    scheduler->limits = *limits;
    scheduler->stats.n_pages = n_pages;
    TAILQ_INIT(&scheduler->waiting);
    TAILQ_INIT(&scheduler->running);
    TAILQ_INIT(&scheduler->news);
    TAILQ_INIT(&scheduler->queued_masks);
    for (int32_t slot = 0; slot < limits->max_num_seqs; slot++)
        scheduler->slots[slot] = slot;
    scheduler->pool = page_pool_new(n_pages);
    scheduler->cache = prefix_cache_new(n_pages);
    scheduler->snapshots = limits->n_snapshots > 0 ? snapshots_new(limits->n_snapshots) : NULL;
    if (!scheduler->pool || !scheduler->cache || (limits->n_snapshots > 0 && !scheduler->snapshots)) {
        scheduler_free(scheduler);
        return NULL;
    }
    return scheduler;
}

void scheduler_free(struct scheduler *scheduler)
{
    if (!scheduler)
        return;
    assert(TAILQ_EMPTY(&scheduler->waiting) && TAILQ_EMPTY(&scheduler->running));
    page_pool_free(scheduler->pool);
    prefix_cache_free(scheduler->cache);
    snapshots_free(scheduler->snapshots);
    free(scheduler);
}

/* A request's life */

static void insert_behind_equals(struct request_list *list, struct request *request)
{
    struct request *before = TAILQ_LAST(list, request_list);
    while (before && before->priority > request->priority)
        before = TAILQ_PREV(before, request_list, link);
    if (before)
        TAILQ_INSERT_AFTER(list, before, request, link);
    else
        TAILQ_INSERT_HEAD(list, request, link);
}

static void insert_before_equals(struct request_list *list, struct request *request)
{
    struct request *after = TAILQ_FIRST(list);
    while (after && after->priority < request->priority)
        after = TAILQ_NEXT(after, link);
    if (after)
        TAILQ_INSERT_BEFORE(after, request, link);
    else
        TAILQ_INSERT_TAIL(list, request, link);
}

bool scheduler_add(struct scheduler *scheduler, struct request **requests, int32_t n_requests, int64_t now_ns)
{
    int64_t n_places = (int64_t)scheduler->limits.max_num_seqs + scheduler->limits.max_queue;
    if (n_requests > n_places - scheduler->n_unfinished)
        return false;
    for (int32_t i = 0; i < n_requests; i++) {
        requests[i]->state = REQUEST_WAITING;
        requests[i]->submitted_ns = now_ns;
        insert_behind_equals(&scheduler->waiting, requests[i]);
    }
    scheduler->n_unfinished += n_requests;
    scheduler->stats.n_waiting += n_requests;
    return true;
}

void books_take_page(struct scheduler *scheduler, struct request *request)
{
    int32_t page = page_pool_take(scheduler->pool);
    prefix_cache_remove(scheduler->cache, page);
    request->pages[request->n_pages++] = page;
}

static void leave_waiting(struct scheduler *scheduler, struct request *request)
{
    TAILQ_REMOVE(&scheduler->waiting, request, link);
    scheduler->stats.n_waiting--;
}

static void leave_running(struct scheduler *scheduler, struct request *request)
{
    assert(request->n_in_flight == 0);
    /* Backwards, so that a cached prompt is evicted from its end and what remains is still a prefix. */
    while (request->n_pages > 0) {
        int32_t page = request->pages[--request->n_pages];
        page_pool_unref(scheduler->pool, page, prefix_cache_holds(scheduler->cache, page));
    }
    snapshots_release(scheduler->snapshots, request, false);
    scheduler->slots[--scheduler->stats.n_running] = request->slot;
    TAILQ_REMOVE(&scheduler->running, request, link);
}

/* Takes back what a finished request holds, and frees a released one, unless it is still in use. */
static void collect(struct scheduler *scheduler, struct request *request)
{
    if (request->finish == FINISH_NONE || request->n_in_flight > 0)
        return;
    if (request->state == REQUEST_WAITING)
        leave_waiting(scheduler, request);
    else if (request->state == REQUEST_RUNNING)
        leave_running(scheduler, request);
    request->state = REQUEST_RETIRED;
    if (request->is_released && !(request->mask && request->mask->state == MASK_FILLING))
        request_free(request);
}

static void finish(struct scheduler *scheduler, struct request *request, enum finish_reason reason,
                   const char *error)
{
    request->finish = reason;
    request->error = error;
    scheduler->n_unfinished--;
    if (request->mask && request->mask->state == MASK_QUEUED) {
        TAILQ_REMOVE(&scheduler->queued_masks, request, mask_link);
        request->mask->state = MASK_NONE;
    }
}

static void queue_mask(struct scheduler *scheduler, struct request *request)
{
    request->mask->state = MASK_QUEUED;
    TAILQ_INSERT_TAIL(&scheduler->queued_masks, request, mask_link);
}

void books_start(struct scheduler *scheduler, struct request *request, int32_t n_hits, int64_t now_ns)
{
    leave_waiting(scheduler, request);
    insert_behind_equals(&scheduler->running, request);
    request->state = REQUEST_RUNNING;
    request->slot = scheduler->slots[scheduler->stats.n_running++];
    request->n_planned = n_hits * PAGE_TOKENS;
    request->n_mapped_pages = 0;
    request->is_prefilled = request->is_holding = false;
    while (request->n_pages < n_hits)
        page_pool_ref(scheduler->pool, request->pages[request->n_pages++]);
    while (request->n_pages < n_pages_to_start(request))
        books_take_page(scheduler, request);

    if (request->scheduled_ns)
        return;
    request->scheduled_ns = now_ns;
    request->n_cached_tokens = request->n_planned;
    if (request->mask && request->max_len > request->n_prompt)
        queue_mask(scheduler, request);
    if (scheduler->limits.no_prefix_caching)
        return;
    scheduler->stats.n_hit_tokens += (uint64_t)request->n_cached_tokens;
    scheduler->stats.n_queried_tokens += (uint64_t)request->n_prompt;
}

void books_preempt(struct scheduler *scheduler, struct request *request)
{
    leave_running(scheduler, request);
    request->state = REQUEST_WAITING;
    insert_before_equals(&scheduler->waiting, request);
    scheduler->stats.n_waiting++;
    scheduler->stats.n_preemptions++;
}

static void add_news(struct scheduler *scheduler, struct request *request, int64_t now_ns)
{
    request->updated_ns = now_ns;
    if (!request->has_news)
        TAILQ_INSERT_TAIL(&scheduler->news, request, news_link);
    request->has_news = true;
}

static void drop_news(struct scheduler *scheduler, struct request *request)
{
    if (request->has_news)
        TAILQ_REMOVE(&scheduler->news, request, news_link);
    request->has_news = false;
}

void scheduler_release(struct scheduler *scheduler, struct request *request)
{
    if (request->finish == FINISH_NONE)
        finish(scheduler, request, FINISH_ERROR, "cancelled");
    drop_news(scheduler, request);
    request->is_released = true;
    collect(scheduler, request);
}

static void fail_list(struct scheduler *scheduler, struct request_list *list, const char *error,
                      int64_t now_ns)
{
    for (struct request *request = TAILQ_FIRST(list), *next; request; request = next) {
        next = TAILQ_NEXT(request, link);
        if (request->finish != FINISH_NONE)
            continue;
        finish(scheduler, request, FINISH_ERROR, error);
        add_news(scheduler, request, now_ns);
        collect(scheduler, request);
    }
}

void scheduler_fail(struct scheduler *scheduler, const char *error, int64_t now_ns)
{
    fail_list(scheduler, &scheduler->running, error, now_ns);
    fail_list(scheduler, &scheduler->waiting, error, now_ns);
}

void scheduler_reset_prefix_cache(struct scheduler *scheduler)
{
    prefix_cache_clear(scheduler->cache);
    if (scheduler->snapshots)
        snapshots_forget_all(scheduler->snapshots);
}

/* Results */

static bool is_faulty(const struct chunk *chunk)
{
    for (int32_t i = 0; i < chunk_n_scored(chunk); i++)
        if (chunk->scores[i].faulty)
            return true;
    return chunk_samples(chunk) && chunk->sample->faulty;
}

static void take_token(struct scheduler *scheduler, struct request *request,
                       const struct sample_result *sample, int64_t now_ns)
{
    if (request->n_tokens == request->n_prompt)
        request->first_token_ns = now_ns;
    request_score(request, request->n_tokens, sample);
    request->tokens[request->n_tokens++] = sample->token;
    scheduler->stats.n_generated_tokens++;
    if (request_stops_at(request, sample->token))
        finish(scheduler, request, FINISH_STOP, NULL);
}

/* Takes the token that comes next, if one is wanted. */
static void advance(struct scheduler *scheduler, struct request *request, const struct sample_result *sample,
                    int64_t now_ns)
{
    if (request->n_tokens == request->n_prompt)
        scheduler->stats.n_prompt_tokens += (uint64_t)request->n_prompt;
    request->n_prefilled_tokens = request->n_prompt;
    if (request->n_tokens < request->max_len)
        take_token(scheduler, request, sample, now_ns);
    if (request->n_tokens == request->max_len && request->finish == FINISH_NONE)
        finish(scheduler, request, FINISH_LENGTH, NULL);
    add_news(scheduler, request, now_ns);
}

static void take_results(struct scheduler *scheduler, const struct chunk *chunk, int64_t now_ns)
{
    struct request *request = chunk->request;
    if (is_faulty(chunk)) {
        for (int32_t i = 0; i < request->n_keys; i++) /* Any of its pages may be the cause. */
            prefix_cache_remove(scheduler->cache, request->pages[i]);
        if (scheduler->snapshots)
            snapshots_forget(scheduler->snapshots, request);
        finish(scheduler, request, FINISH_ERROR, "the model produced logits that are not finite");
        add_news(scheduler, request, now_ns);
        return;
    }
    for (int32_t i = 0; i < chunk_n_scored(chunk); i++)
        request_score(request, chunk->position + 1 + i, &chunk->scores[i]);

    if (chunk_end(chunk) == request->n_prompt) {
        request->is_prefilled = true;
        for (int32_t i = 0; i < request->n_keys; i++)
            prefix_cache_insert(scheduler->cache, &request->keys[i], request->pages[i]);
        snapshots_release(scheduler->snapshots, request, true);
    }
    if (!chunk_samples(chunk) && chunk_end(chunk) > request->n_prefilled_tokens) {
        request->n_prefilled_tokens = chunk_end(chunk);
        if (request->reports_progress)
            add_news(scheduler, request, now_ns);
    }
    /* The next token may be known already: part of the prompt, or a replay. */
    if (chunk_end(chunk) >= request->n_tokens && !chunk->holds)
        advance(scheduler, request, chunk->sample, now_ns);
}

void scheduler_complete(struct scheduler *scheduler, const struct step *step, int64_t now_ns)
{
    for (const struct chunk *chunk = step->chunks; chunk < step->chunks + step->n_chunks; chunk++) {
        if (chunk->request->finish == FINISH_NONE)
            take_results(scheduler, chunk, now_ns);
        chunk->request->n_in_flight--;
        collect(scheduler, chunk->request);
    }
    scheduler->n_steps_in_flight--;
    scheduler->stats.n_steps++;
}

bool scheduler_has_news(const struct scheduler *scheduler)
{
    return !TAILQ_EMPTY(&scheduler->news);
}

bool scheduler_poll(struct scheduler *scheduler, struct request_update *out)
{
    struct request *request = TAILQ_FIRST(&scheduler->news);
    if (!request)
        return false;
    drop_news(scheduler, request);
    *out = request_take_update(request);
    return true;
}

struct engine_stats scheduler_stats(const struct scheduler *scheduler)
{
    struct engine_stats stats = scheduler->stats;
    stats.n_used_pages = stats.n_pages - page_pool_n_idle(scheduler->pool);
    return stats;
}

/* Masks and draws */

struct request *scheduler_take_mask(struct scheduler *scheduler)
{
    struct request *request = TAILQ_FIRST(&scheduler->queued_masks);
    if (!request)
        return NULL;
    TAILQ_REMOVE(&scheduler->queued_masks, request, mask_link);
    request->mask->state = MASK_FILLING;
    scheduler->n_filling_masks++;
    return request;
}

void scheduler_complete_mask(struct scheduler *scheduler, struct request *request, int status, int64_t now_ns)
{
    request->mask->state = MASK_READY;
    scheduler->n_filling_masks--;
    if (status < 0 && request->finish == FINISH_NONE) {
        finish(scheduler, request, FINISH_ERROR, request->mask->error.message);
        add_news(scheduler, request, now_ns);
    }
    collect(scheduler, request);
}

bool scheduler_has_queued_masks(const struct scheduler *scheduler)
{
    return !TAILQ_EMPTY(&scheduler->queued_masks);
}

bool scheduler_awaits_masks(const struct scheduler *scheduler)
{
    return scheduler_has_queued_masks(scheduler) || scheduler->n_filling_masks > 0;
}

/* Faulty logits have ended their request already, with the step that set them aside. */
void scheduler_complete_draws(struct scheduler *scheduler, const struct draws *draws, int64_t now_ns)
{
    for (int32_t i = 0; i < draws->n_draws; i++) {
        struct request *request = draws->requests[i];
        if (request->finish == FINISH_NONE)
            advance(scheduler, request, &draws->samples[i], now_ns);
        if (request->finish == FINISH_NONE)
            queue_mask(scheduler, request);
        request->n_in_flight--;
        collect(scheduler, request);
    }
    scheduler->n_steps_in_flight--;
}

/* The integrity check */

static bool count_uses(const struct scheduler *scheduler, int32_t *page_uses, int32_t *slot_uses)
{
    for (int32_t i = scheduler->stats.n_running; i < scheduler->limits.max_num_seqs; i++)
        slot_uses[scheduler->slots[i]]++;
    for (const struct request *request = TAILQ_FIRST(&scheduler->running); request;
         request = TAILQ_NEXT(request, link)) {
        slot_uses[request->slot]++;
        for (int32_t i = 0; i < request->n_pages; i++) {
            int32_t page = request->pages[i];
            page_uses[page]++;
            bool is_shared =
                page_pool_n_users(scheduler->pool, page) > 1 || prefix_cache_holds(scheduler->cache, page);
            if (is_shared && i >= MIN(request->n_keys, request->n_planned / PAGE_TOKENS))
                return false;
        }
    }
    return true;
}

bool scheduler_is_sound(const struct scheduler *scheduler)
{
    int32_t n_pages = scheduler->stats.n_pages, n_slots = scheduler->limits.max_num_seqs;
    int32_t *uses = calloc((size_t)n_pages + (size_t)n_slots, sizeof(*uses));
    bool is_sound = uses && count_uses(scheduler, uses, uses + n_pages);
    for (int32_t page = 0; is_sound && page < n_pages; page++)
        is_sound = uses[page] == page_pool_n_users(scheduler->pool, page);
    for (int32_t slot = 0; is_sound && slot < n_slots; slot++)
        is_sound = uses[n_pages + slot] == 1;
    free(uses);
    if (scheduler->snapshots && !snapshots_are_sound(scheduler->snapshots, &scheduler->running))
        return false;
    return is_sound && page_pool_is_sound(scheduler->pool) && prefix_cache_is_sound(scheduler->cache);
}
