/* The scheduler's policy: who gets pages, who starts, and what the next step or draw holds. */
#include "server/engine/books.h"
#include "server/engine/budget.h"

/* Pages for the decode rows */

static bool wants_prefill(const struct request *request)
{
    return request->finish == FINISH_NONE && request->n_planned < request->n_prompt;
}

/* A sequence's last token needs no row. */
static bool wants_decode(const struct request *request)
{
    return request->finish == FINISH_NONE && request->n_planned >= request->n_prompt &&
           request->n_planned < request->max_len - 1 && !request->is_holding;
}

/* When the pool is dry, the last running requests make way. The first fits alone, so it always advances.
 * Returns false if that has to wait for the steps in flight, which hold the pages and may yet free some. */
static bool grow_sequences(struct scheduler *scheduler)
{
    for (struct request *request = TAILQ_FIRST(&scheduler->running); request;
         request = TAILQ_NEXT(request, link)) {
        if (!wants_decode(request) || request->n_planned < request->n_pages * PAGE_TOKENS)
            continue;
        while (page_pool_n_idle(scheduler->pool) == 0) {
            if (scheduler->n_steps_in_flight > 0)
                return false;
            struct request *last = TAILQ_LAST(&scheduler->running, request_list);
            books_preempt(scheduler, last);
            if (last == request)
                return true;
        }
        books_take_page(scheduler, request);
    }
    return true;
}

/* Admission */

/* Rows that must give logits cannot come from the cache: the prompt's last, and all that are scored. */
static int32_t n_reusable_pages(const struct request *request)
{
    return request_is_scoring(request) ? 0 : MIN(request->n_keys, (request->n_prompt - 1) / PAGE_TOKENS);
}

/* Whether a running prefill will soon cache more of this prompt. Computing the shared pages beside it would
 * take twice their time, so it is worth waiting for if they are at least half of what it has left. */
static bool gains_by_waiting(const struct scheduler *scheduler, const struct request *request, int32_t n_hits)
{
    for (const struct request *other = TAILQ_FIRST(&scheduler->running); other;
         other = TAILQ_NEXT(other, link)) {
        if (other->is_prefilled || other->finish != FINISH_NONE)
            continue;
        int32_t n_pages_left = (other->n_prompt - other->n_planned) / PAGE_TOKENS;
        int32_t n_shared = n_hits + MAX(n_pages_left / 2, 1);
        if (n_shared <= MIN(n_reusable_pages(request), other->n_keys) &&
            page_keys_equal(&request->keys[n_shared - 1], &other->keys[n_shared - 1]))
            return true;
    }
    return false;
}

/* A page is left over for each running request, or the newcomer would soon be preempted. */
static bool has_room(const struct scheduler *scheduler, const struct request *request, int32_t n_hits)
{
    int32_t n_needed = n_pages_to_start(request) + scheduler->stats.n_running;
    for (int32_t i = 0; i < n_hits; i++)
        n_needed -= page_pool_n_users(scheduler->pool, request->pages[i]) > 0;
    return n_needed <= page_pool_n_idle(scheduler->pool);
}

/* Nobody overtakes a request that is short of pages, so a long one cannot starve. */
static void admit(struct scheduler *scheduler, int64_t now_ns)
{
    for (struct request *request = TAILQ_FIRST(&scheduler->waiting), *next;
         request && scheduler->stats.n_running < scheduler->limits.max_num_seqs; request = next) {
        next = TAILQ_NEXT(request, link);
        int32_t n_cached =
            prefix_cache_match(scheduler->cache, request->keys, n_reusable_pages(request), request->pages);
        int32_t n_hits =
            scheduler->snapshots ? snapshots_match(scheduler->snapshots, request, n_cached) : n_cached;
        if (gains_by_waiting(scheduler, request, n_hits))
            continue;
        if (!has_room(scheduler, request, n_hits))
            break;
        books_start(scheduler, request, n_hits, now_ns);
        if (scheduler->snapshots)
            snapshots_start(scheduler->snapshots, request, n_hits, n_cached);
    }
}

/* The step */

static int32_t gather(const struct scheduler *scheduler, struct chunk *chunks,
                      bool (*wants)(const struct request *), int32_t n_rows)
{
    int32_t n_chunks = 0;
    for (struct request *request = TAILQ_FIRST(&scheduler->running); request;
         request = TAILQ_NEXT(request, link))
        if (wants(request))
            chunks[n_chunks++] = (struct chunk){.request = request,
                                                .position = request->n_planned,
                                                .n_rows = n_rows,
                                                .first_new_page = request->n_mapped_pages,
                                                .restored = NO_SNAPSHOT,
                                                .saved = NO_SNAPSHOT};
    return n_chunks;
}

static void plan_snapshots(struct scheduler *scheduler, struct chunk *chunk)
{
    if (chunk->first_new_page == 0 && chunk->position > 0)
        chunk->restored = chunk->request->snapshots[0].snapshot;
    chunk->saved = snapshots_take(scheduler->snapshots, chunk->request, chunk_end(chunk));
}

bool scheduler_plan(struct scheduler *scheduler, struct step *step, int64_t now_ns)
{
    if (!grow_sequences(scheduler))
        return false;
    admit(scheduler, now_ns);

    step->n_decode = gather(scheduler, step->chunks, wants_decode, 1);
    struct chunk *prefill = step->chunks + step->n_decode;
    int32_t n_prompts = gather(scheduler, prefill, wants_prefill, 0);
    scheduler->rounds_up = !scheduler->rounds_up;
    step->n_chunks =
        step->n_decode + budget_share(prefill, n_prompts, scheduler->limits.max_num_batched_tokens,
                                      scheduler->rounds_up, scheduler->snapshots);
    if (step->n_chunks == 0)
        return false;
    for (int32_t i = step->n_decode; scheduler->snapshots && i < step->n_chunks; i++)
        plan_snapshots(scheduler, &step->chunks[i]);

    for (struct chunk *chunk = step->chunks; chunk < step->chunks + step->n_chunks; chunk++) {
        struct request *request = chunk->request;
        chunk->holds = request->mask && chunk_generates(chunk) && chunk_end(chunk) >= request->n_tokens;
        request->is_holding = chunk->holds;
        request->n_planned = chunk_end(chunk);
        request->n_mapped_pages = request->n_pages;
        request->n_in_flight++;
    }
    step->planned_ns = now_ns;
    scheduler->n_steps_in_flight++;
    return true;
}

bool scheduler_plan_draws(struct scheduler *scheduler, struct draws *draws)
{
    draws->n_draws = 0;
    for (struct request *request = TAILQ_FIRST(&scheduler->running); request;
         request = TAILQ_NEXT(request, link)) {
        if (!request->is_holding || request->mask->state != MASK_READY || request->finish != FINISH_NONE)
            continue;
        request->is_holding = false;
        request->mask->state = MASK_NONE;
        request->n_in_flight++;
        draws->requests[draws->n_draws++] = request;
    }
    scheduler->n_steps_in_flight += draws->n_draws > 0;
    return draws->n_draws > 0;
}
