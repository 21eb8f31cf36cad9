#include "server/engine/budget.h"

#include <stdlib.h>

/* As parts of the budget: the longest prompt that is short, what passes of short prompts may take between two that
 * are open to all, and the least that one is charged, since even a few rows read all the weights. */
enum { SHORT_DIVISOR = 4, OVERTAKING_DIVISOR = 2, MIN_CHARGE_DIVISOR = 8 };

struct budget {
    int32_t n_tokens, n_started_tokens;
    struct cache_manager *cache;
};

static int32_t n_prompt_left(const struct segment *segment)
{
    return segment->request->n_prompt - segment_end(segment);
}

/* Lengthens the segments in turn, each to the end of its prompt, to its next snapshot or to the last page
 * boundary that the budget and the pools reach. */
static void spend(struct budget *budget, struct segment *segments, int32_t n_segments)
{
    for (struct segment *segment = segments; segment < segments + n_segments; segment++) {
        int32_t end = segment_end(segment);
        int32_t stop = cache_manager_next_stop(budget->cache, segment->request, segment->position);
        int32_t n_rows = MIN(n_prompt_left(segment), stop - end);
        if (n_rows > budget->n_tokens)
            n_rows = budget->n_tokens / PAGE_TOKENS * PAGE_TOKENS;
        bool starts = n_rows > 0 && segment->n_rows == 0 && segment->is_first;
        if (starts && segment->request->n_tokens > budget->n_started_tokens)
            continue;
        budget->n_started_tokens -= starts ? segment->request->n_tokens : 0;
        n_rows = cache_manager_grow(budget->cache, segment->request, end + n_rows) - end;
        segment->n_rows += n_rows;
        budget->n_tokens -= n_rows;
    }
}

static int compare_prompt_left(const void *a, const void *b)
{
    return n_prompt_left(a) - n_prompt_left(b);
}

/* Keeps only the short prompts, if it is their turn. None overtakes a more urgent one. Returns how many are kept. */
static int32_t let_short_overtake(struct segment *segments, int32_t n_segments, int32_t n_tokens,
                                  struct budget_turns *turns)
{
    const int32_t max_rows = n_tokens / SHORT_DIVISOR;
    int32_t n_short = 0;
    int64_t n_rows = 0;
    for (int32_t i = 0; i < n_segments && segments[i].request->priority == segments->request->priority; i++) {
        if (n_prompt_left(&segments[i]) <= max_rows) {
            n_short++;
            n_rows += n_prompt_left(&segments[i]);
        }
    }
    if (n_short == 0 || n_short == n_segments ||
        turns->n_overtaking_tokens + n_rows > n_tokens / OVERTAKING_DIVISOR) {
        *turns = (struct budget_turns){.rounds_up = !turns->rounds_up};
        return n_segments;
    }
    turns->n_overtaking_tokens += MAX((int32_t)n_rows, n_tokens / MIN_CHARGE_DIVISOR);
    for (int32_t i = 0, n_kept = 0; n_kept < n_short; i++)
        if (n_prompt_left(&segments[i]) <= max_rows)
            segments[n_kept++] = segments[i];
    return n_short;
}

int32_t budget_share(struct segment *segments, int32_t n_segments, const struct engine_limits *limits,
                     struct budget_turns *turns, struct cache_manager *cache)
{
    const int32_t n_tokens = limits->max_num_batched_tokens;
    n_segments = let_short_overtake(segments, n_segments, n_tokens, turns);
    int32_t half = (n_tokens / PAGE_TOKENS + turns->rounds_up) / 2 * PAGE_TOKENS;
    struct budget budget = {half, limits->max_started_tokens, cache};
    spend(&budget, segments, n_segments);
    qsort(segments, (size_t)n_segments, sizeof(*segments), compare_prompt_left);
    budget.n_tokens += n_tokens - half;
    spend(&budget, segments, n_segments);

    int32_t n_kept = 0;
    for (int32_t i = 0; i < n_segments; i++)
        if (segments[i].n_rows > 0)
            segments[n_kept++] = segments[i];
    return n_kept;
}
