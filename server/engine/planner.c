/* The scheduler's policy: who gets pages, who starts, and what the next step or draw holds. */
#include "server/engine/scheduler_state.h"

/* A request that arrives during an idle prefill waits for one step, which has this part of the usual tokens. */
enum { IDLE_BUDGET_DIVISOR = 32 };

/* A page for each request's next row */

static bool may_have_rows(const struct request *request)
{
    return request->finish == FINISH_NONE && !request->restarts && !request->lacks_page &&
           request->n_loads == 0;
}

static bool wants_prefill(const struct request *request)
{
    return may_have_rows(request) && request->n_planned < request->n_prompt;
}

/* A sequence's last token needs no row. */
static bool wants_decode(const struct request *request)
{
    return may_have_rows(request) && request->n_planned >= request->n_prompt &&
           request->n_planned < request->max_len - 1 && !request->awaits_draw;
}

/* The position after the request's next row, if all its guesses in flight are right. A run ends with its page,
 * so this one's page is all that it needs. */
static int32_t latest_next_end(const struct request *request)
{
    const int32_t end = request->n_planned + request->n_guesses_in_flight + 1;
    return request->n_guesses_in_flight > 0 ? MIN(end, request->max_len - 1) : end;
}

static bool is_past_prompt_in_replay(const struct request *request)
{
    return request->is_replaying && request->n_planned >= request->n_prompt;
}

/* The last running request makes way. But one that is replaying its answer first gets a new token, or frequent
 * preemptions could keep it from ever advancing. NULL if `request` is to wait for that, a few steps. */
static struct request *choose_victim(const struct scheduler *scheduler, const struct request *request)
{
    struct request *const last = TAILQ_LAST(&scheduler->running, request_list), *victim = last;
    while (victim != request && is_past_prompt_in_replay(victim) && !is_past_prompt_in_replay(request))
        victim = TAILQ_PREV(victim, request_list, link);
    return victim == request && victim != last ? NULL : victim;
}

/* When a pool is empty, other requests make way. The first fits alone, so it always advances.
 * Returns false if that has to wait for the steps in flight or the transfers, which hold the pages and may yet free some.
 * A suspended pass holds pages too and needs further steps, so until it ends a request without a page sits them out. */
static bool grow_sequences(struct scheduler *scheduler)
{
    for (struct request *request = TAILQ_FIRST(&scheduler->running); request;
         request = TAILQ_NEXT(request, link)) {
        request->lacks_page = false;
        const int32_t end = latest_next_end(request);
        while ((wants_decode(request) || wants_prefill(request)) &&
               cache_manager_grow(scheduler->cache, request, end) < end) {
            if (scheduler->suspended.n_segments > 0) {
                request->lacks_page = true;
                break;
            }
            if (scheduler->n_steps_in_flight > 0 || cache_manager_has_transfers(scheduler->cache))
                return false;
            struct request *victim = choose_victim(scheduler, request);
            request->lacks_page = !victim;
            if (victim)
                scheduler_preempt(scheduler, victim);
            if (victim == request)
                return true;
        }
    }
    return true;
}

/* Admission */

/* Rows that must give logits cannot come from the cache: the prompt's last, and all that are scored. */
static int32_t n_reusable_pages(const struct request *request)
{
    return request_is_scoring(request) ? 0 : MIN(request->n_keys, (request->n_prompt - 1) / PAGE_TOKENS);
}

/* A running prefill that will soon cache more of this prompt, or NULL. Computing the shared pages beside it would
 * take twice their time, so it is worth waiting for if they are at least half of what it has left. */
static struct request *prefill_to_wait_for(const struct scheduler *scheduler, const struct request *request,
                                           int32_t n_hits)
{
    for (struct request *other = TAILQ_FIRST(&scheduler->running); other; other = TAILQ_NEXT(other, link)) {
        if (other->is_prefilled || other->finish != FINISH_NONE)
            continue;
        int32_t n_pages_left = (other->n_prompt - other->n_planned) / PAGE_TOKENS;
        int32_t n_shared = n_hits + MAX(n_pages_left / 2, 1);
        if (n_shared <= MIN(n_reusable_pages(request), other->n_keys) &&
            page_keys_equal(&request->keys[n_shared - 1], &other->keys[n_shared - 1]))
            return other;
    }
    return NULL;
}

/* Nobody overtakes a request that is short of pages, so a long one cannot starve. A prefill that a request waits
 * for inherits its priority, or any less urgent prompt could hold that request up. */
static void admit(struct scheduler *scheduler, int64_t now_ns)
{
    for (struct request *request = TAILQ_FIRST(&scheduler->waiting), *next;
         request && scheduler->stats.n_running < scheduler->limits.max_num_seqs; request = next) {
        next = TAILQ_NEXT(request, link);
        int32_t n_hits = cache_manager_match(scheduler->cache, request, n_reusable_pages(request));
        struct request *prefill = prefill_to_wait_for(scheduler, request, n_hits);
        if (prefill) {
            scheduler_set_priority(scheduler, prefill, MIN(prefill->priority, request->priority));
            continue;
        }
        const enum admission admission =
            cache_manager_admit(scheduler->cache, request, scheduler->stats.n_running);
        if (admission == ADMISSION_LACKS_ROOM)
            break;
        if (admission == ADMISSION_NOW)
            scheduler_start_request(scheduler, request, now_ns);
    }
}

/* The step */

static int32_t gather(const struct scheduler *scheduler, struct segment *segments,
                      bool (*wants)(const struct request *), int32_t n_rows)
{
    int32_t n_segments = 0;
    for (struct request *request = TAILQ_FIRST(&scheduler->running); request;
         request = TAILQ_NEXT(request, link))
        if (wants(request))
            segments[n_segments++] =
                (struct segment){.request = request,
                                 .position = request->n_planned,
                                 .n_rows = n_rows,
                                 .is_first = request->n_planned == request->n_hit_pages * PAGE_TOKENS};
    return n_segments;
}

/* Known tokens are replayed as decode rows, to the end of a page at a time. The last has an ordinary row. */
static void plan_replays(struct step *step, const struct engine_limits *limits)
{
    step->n_decode_rows = step->n_decode;
    for (struct segment *segment = step->segments; segment < step->segments + step->n_decode; segment++) {
        const int32_t end = MIN(segment->request->n_tokens - 1, ROUND_UP(segment->position + 1, PAGE_TOKENS));
        const int32_t n_spare = MIN(max_decode_rows(limits) - step->n_decode_rows, limits->max_run_rows - 1);
        segment->is_replay = segment->position < end;
        segment->n_rows = segment->is_replay ? MIN(end - segment->position, 1 + n_spare) : 1;
        step->n_decode_rows += segment->n_rows - 1;
    }
}

/* A segment is in flight from the step with its first layer until the one with its last has been completed. */
static void begin_segment(struct scheduler *scheduler, struct segment *segment)
{
    struct request *request = segment->request;
    segment->max_end = segment_end(segment);
    if (segment_decodes(segment)) {
        segment->max_end =
            MIN(segment->max_end + request->n_guesses_in_flight + segment->n_guesses, request->max_len - 1);
        segment->follows_guesses = request->last_run_guessed;
        request->last_run_guessed = segment->n_guesses > 0;
        request->has_guessed |= segment->n_guesses > 0;
        request->n_guesses_in_flight += segment->n_guesses;
    } else {
        segment->is_replay = request->n_tokens > request->n_prompt;
    }
    segment->defers_sampling = request->mask && segment_generates(segment);
    cache_manager_begin_segment(scheduler->cache, segment);
    request->n_in_flight++;
}

static void end_segment(struct scheduler *scheduler, struct segment *segment)
{
    struct request *request = segment->request;
    request->awaits_draw = segment->defers_sampling;
    request->n_planned = segment_end(segment);
    request->last_step = scheduler->n_planned_steps;
    cache_manager_end_segment(scheduler->cache, segment);
}

/* Returns how many chunks a new prefill pass has. */
static int32_t plan_chunks(struct scheduler *scheduler, struct segment *chunks, bool is_idle_prefill)
{
    const int32_t n_prompts = gather(scheduler, chunks, wants_prefill, 0);
    struct engine_limits budget = scheduler->limits;
    if (is_idle_prefill)
        budget.max_num_batched_tokens =
            ROUND_UP(budget.max_num_batched_tokens / IDLE_BUDGET_DIVISOR, PAGE_TOKENS);
    return budget_share(chunks, n_prompts, &budget, &scheduler->budget_turns, scheduler->cache);
}

/* Returns how many chunks the suspended pass has. What comes before their rows has been done. */
static int32_t resume_chunks(const struct suspended_pass *suspended, struct segment *chunks)
{
    for (int32_t i = 0; i < suspended->n_segments; i++) {
        chunks[i] = suspended->segments[i];
        chunks[i].is_first = false;
        chunks[i].restored = NO_SNAPSHOT;
        for (int32_t p = 0; p < MAX_POOLS; p++)
            chunks[i].new_pages[p].first = chunks[i].new_pages[p].end;
    }
    return suspended->n_segments;
}

/* Whether a stream would wait for the step. One whose mask is late has no row in it. */
static bool has_streams(const struct scheduler *scheduler, const struct step *step)
{
    bool has_any = step->n_decode > 0;
    for (const struct request *request = TAILQ_FIRST(&scheduler->running); request && !has_any;
         request = TAILQ_NEXT(request, link))
        has_any = request->awaits_draw && request->finish == FINISH_NONE;
    return has_any;
}

static void plan_prefill(struct scheduler *scheduler, struct step *step)
{
    const struct suspended_pass *suspended = &scheduler->suspended;
    struct segment *chunks = step->segments + step->n_decode;
    const int32_t n_chunks = suspended->n_segments > 0
                                 ? resume_chunks(suspended, chunks)
                                 : plan_chunks(scheduler, chunks, step->is_idle_prefill);
    step->n_segments = step->n_decode + n_chunks;
    step->slice = (struct layer_range){suspended->next_layer, scheduler->limits.n_layers};
    if (n_chunks > 0 && has_streams(scheduler, step))
        step->slice = slicer_plan(&scheduler->slicer, &scheduler->limits, step, suspended->next_layer);
    step->suspends_prefill = step->slice.end < scheduler->limits.n_layers;
    if (step->slice.first == step->slice.end)
        step->n_segments = step->n_decode;
}

static void commit(struct scheduler *scheduler, struct step *step)
{
    struct suspended_pass *suspended = &scheduler->suspended;
    const bool is_resumed = suspended->n_segments > 0;
    scheduler->n_planned_steps++;
    scheduler->n_steps_in_flight++;
    for (int32_t i = 0; i < (is_resumed ? step->n_decode : step->n_segments); i++)
        begin_segment(scheduler, &step->segments[i]);
    for (int32_t i = 0; i < step_n_ending(step); i++)
        end_segment(scheduler, &step->segments[i]);

    suspended->next_layer = step->suspends_prefill ? step->slice.end : 0;
    if (!step->suspends_prefill)
        suspended->n_segments = 0;
    for (int32_t i = step_n_ending(step); !is_resumed && i < step->n_segments; i++)
        suspended->segments[suspended->n_segments++] = step->segments[i];
}

bool scheduler_plan(struct scheduler *scheduler, struct step *step, int64_t now_ns)
{
    const struct engine_limits *limits = &scheduler->limits;
    step->is_idle_prefill = scheduler->idle_prefill && scheduler->idle_prefill->finish == FINISH_NONE;
    if ((step->is_idle_prefill && scheduler->n_steps_in_flight > 0) || !grow_sequences(scheduler))
        return false;
    admit(scheduler, now_ns);

    step->n_decode = gather(scheduler, step->segments, wants_decode, 1);
    plan_replays(step, limits);
    guess_policy_plan(&scheduler->guess_policy, limits, step);
    plan_prefill(scheduler, step);
    if (step->n_segments == 0)
        return false;
    step->planned_ns = now_ns;
    commit(scheduler, step);
    return true;
}

bool scheduler_plan_draws(struct scheduler *scheduler, struct draws *draws)
{
    draws->n_draws = 0;
    for (struct request *request = TAILQ_FIRST(&scheduler->running); request;
         request = TAILQ_NEXT(request, link)) {
        if (!request->awaits_draw || request->mask->state != MASK_READY || request->finish != FINISH_NONE)
            continue;
        request->awaits_draw = false;
        request->mask->state = MASK_NONE;
        request->n_in_flight++;
        draws->requests[draws->n_draws++] = request;
    }
    scheduler->n_steps_in_flight += draws->n_draws > 0;
    return draws->n_draws > 0;
}
