/* Snapshots are few, so each prompt has one that is a likely hit: its tip, from which its next turn will resume.
 * The others are spares, which are evicted first until a request resumes from them. */
#include "server/engine/cache/snapshots.h"

#include <stdlib.h>

enum { FIRST_MILESTONE_PAGES = 64, FIRST_DISTANCE_PAGES = 4, DISTANCE_FACTOR = 4 };

/* A stop costs one more pass over the weights, which takes about as long as this part of a step's prompt tokens. */
enum { STOPS_PER_STEP = 8 };

/* A chat's prompt ends with the opening of the answer, such as <think>, which the next turn's may not have. */
enum { ANSWER_OPENING_TOKENS = 16 };

/* Spares keep this part of the pool, which the tips of finished conversations would otherwise fill for good. */
enum { SNAPSHOTS_PER_SPARE = 8 };

struct role {
    bool is_likely_hit;
    bool ends_prompt; /* A longer prompt supersedes it. */
};

struct snapshots {
    struct tiered_pool pool;
    int32_t n_snapshots;
    int32_t stop_cost_pages;
    struct role roles[];
};

struct snapshots *snapshots_new(int32_t n_snapshots, int32_t n_step_tokens, const struct host_shape *host)
{
    struct snapshots *snapshots = calloc(1, sizeof(*snapshots) + (size_t)n_snapshots * sizeof(struct role));
    if (!snapshots)
        return NULL;
    snapshots->n_snapshots = n_snapshots;
    snapshots->stop_cost_pages = n_step_tokens / STOPS_PER_STEP / PAGE_TOKENS;
    if (tiered_pool_init(&snapshots->pool, n_snapshots, host, n_snapshots / 2))
        return snapshots;
    snapshots_free(snapshots);
    return NULL;
}

void snapshots_free(struct snapshots *snapshots)
{
    if (snapshots)
        tiered_pool_free(&snapshots->pool);
    free(snapshots);
}

struct tiered_pool *snapshots_pool(struct snapshots *snapshots)
{
    return &snapshots->pool;
}

/* The device's snapshot of the request's first n_pages. */
static int32_t find(const struct snapshots *snapshots, const struct request *request, int32_t n_pages)
{
    int32_t snapshot = prefix_cache_find(snapshots->pool.index, &request->keys[n_pages - 1]);
    return snapshot == NO_PAGE ? NO_SNAPSHOT : snapshot;
}

static int32_t hold(struct request *request, int32_t snapshot, int32_t n_pages)
{
    request->snapshots[request->n_snapshots++] = (struct held_snapshot){snapshot, n_pages};
    return snapshot;
}

/* Makes the request hold its snapshot at this index no longer, and returns it. */
static struct held_snapshot let_go(struct request *request, int32_t index)
{
    const struct held_snapshot held = request->snapshots[index];
    for (request->n_snapshots--; index < request->n_snapshots; index++)
        request->snapshots[index] = request->snapshots[index + 1];
    return held;
}

void snapshots_start(struct snapshots *snapshots, struct request *request)
{
    const int32_t n_hits = request->n_hit_pages;
    request->checkpoint.snapshot = NO_SNAPSHOT;
    if (n_hits == 0)
        return;
    int32_t snapshot = find(snapshots, request, n_hits);
    if (snapshot == NO_SNAPSHOT) {
        snapshot = tiered_pool_load(&snapshots->pool, &request->keys[n_hits - 1], request);
        snapshots->roles[snapshot].ends_prompt = true;
    } else {
        page_pool_ref(snapshots->pool.pages, snapshot);
    }
    snapshots->roles[hold(request, snapshot, n_hits)].is_likely_hit |= !request->is_idle_prefill;
}

/* Where to take them */

/* The last page that the same prompt could reuse. */
static int32_t last_page(const struct request *request)
{
    return MIN(request->n_keys, (request->n_prompt - 1) / PAGE_TOKENS);
}

/* An answer that is prefilled again has no tip, since the next turn may well leave its reasoning out. */
static int32_t tip_page(const struct request *request)
{
    const int32_t n_kept = MAX(request->n_prompt - ANSWER_OPENING_TOKENS, 0);
    return request->is_idle_prefill ? 0 : MIN(request->n_keys, n_kept / PAGE_TOKENS);
}

/* Each stop ends a chunk early, so they are few:
 *   the tip and the last page, which are mostly the same, and 4, 16, 64, ... pages before, for another ending;
 *   pages 64, 128, 256, ..., for another middle;
 *   the page where this prompt left the cached ones, since others are likely to leave them there too.
 * Those for another ending or middle are left out where they would spare less than they cost. */
static int32_t next_stop_page(const struct snapshots *snapshots, const struct request *request, int32_t page)
{
    const int32_t last = last_page(request);
    if (page >= last)
        return 0;
    if (page >= tip_page(request))
        return last;
    int32_t stop = tip_page(request);
    const int32_t cost = snapshots->stop_cost_pages, after = MAX(page, request->n_hit_pages + cost);
    for (int32_t distance = MAX(FIRST_DISTANCE_PAGES, cost); last - distance > after;
         distance *= DISTANCE_FACTOR)
        stop = last - distance;
    int32_t milestone = FIRST_MILESTONE_PAGES;
    while (milestone <= after)
        milestone *= 2;
    stop = MIN(stop, milestone);
    const int32_t branch = request->n_branch_pages;
    return branch > MAX(page, request->n_hit_pages + 1) ? MIN(stop, branch) : stop;
}

int32_t snapshots_next_stop(const struct snapshots *snapshots, const struct request *request,
                            int32_t position)
{
    if (page_pool_n_idle(snapshots->pool.pages) == 0 && request->n_snapshots == 0 &&
        request->checkpoint.snapshot == NO_SNAPSHOT)
        return INT32_MAX;
    int32_t stop = next_stop_page(snapshots, request, position / PAGE_TOKENS);
    return stop > 0 ? stop * PAGE_TOKENS : INT32_MAX;
}

/* Which to evict */

/* The value of the idle snapshot to evict for a tip or a spare, or N_PAGE_VALUES if none should go. */
static enum page_value choose_victim(const struct snapshots *snapshots, bool is_tip)
{
    const struct page_pool *pages = snapshots->pool.pages;
    const int32_t n_spares = page_pool_n_worth(pages, PAGE_UNLIKELY_HIT);
    const int32_t n_kept_spares = snapshots->n_snapshots / SNAPSHOTS_PER_SPARE;
    if (page_pool_n_worth(pages, PAGE_UNCACHED) > 0)
        return PAGE_UNCACHED;
    if (n_spares > n_kept_spares)
        return PAGE_UNLIKELY_HIT;
    if (page_pool_n_worth(pages, PAGE_OFFLOADED) > 0)
        return PAGE_OFFLOADED;
    const int32_t n_likely = page_pool_n_worth(pages, PAGE_LIKELY_HIT);
    if (!snapshots->pool.host && n_likely > 0 && n_likely >= snapshots->n_snapshots - n_kept_spares + !is_tip)
        return PAGE_LIKELY_HIT;
    return n_spares > 0 ? PAGE_UNLIKELY_HIT : N_PAGE_VALUES;
}

/* A request reuses its checkpoint first. If no snapshot should go, its tip takes the place of a spare that it is
 * still writing, or failing that of the oldest tip. */
static int32_t find_room(struct snapshots *snapshots, struct request *request, bool is_tip)
{
    int32_t snapshot = request->checkpoint.snapshot;
    request->checkpoint.snapshot = NO_SNAPSHOT;
    if (snapshot != NO_SNAPSHOT)
        return snapshot;
    const enum page_value value = choose_victim(snapshots, is_tip);
    if (value == N_PAGE_VALUES) {
        for (int32_t i = 0; is_tip && i < request->n_snapshots; i++)
            if (request->snapshots[i].n_pages > request->n_hit_pages)
                return let_go(request, i).snapshot;
        const bool can_evict = is_tip && page_pool_n_idle(snapshots->pool.pages) > 0;
        return can_evict ? tiered_pool_take(&snapshots->pool) : NO_SNAPSHOT;
    }
    snapshot = page_pool_next(snapshots->pool.pages, value);
    page_pool_ref(snapshots->pool.pages, snapshot);
    prefix_cache_remove(snapshots->pool.index, snapshot);
    return snapshot;
}

/* A chunk that ends at no stop overwrites the request's checkpoint. */
int32_t snapshots_take(struct snapshots *snapshots, struct request *request, int32_t position, int32_t end)
{
    const int32_t n_pages = end / PAGE_TOKENS;
    if (end == request->n_prompt || n_pages > last_page(request) ||
        tiered_pool_find(&snapshots->pool, &request->keys[n_pages - 1]) != NO_PAGE)
        return NO_SNAPSHOT;
    const int32_t snapshot = find_room(snapshots, request, n_pages == tip_page(request));
    if (snapshot == NO_SNAPSHOT)
        return NO_SNAPSHOT;
    snapshots->roles[snapshot] = (struct role){.ends_prompt = n_pages >= tip_page(request)};
    if (n_pages == next_stop_page(snapshots, request, position / PAGE_TOKENS))
        return hold(request, snapshot, n_pages);
    request->checkpoint = (struct held_snapshot){snapshot, n_pages};
    return snapshot;
}

/* Caching them */

static enum page_value value_of(const struct snapshots *snapshots, int32_t snapshot)
{
    if (!prefix_cache_contains(snapshots->pool.index, snapshot))
        return PAGE_UNCACHED;
    return snapshots->roles[snapshot].is_likely_hit ? PAGE_LIKELY_HIT : PAGE_UNLIKELY_HIT;
}

static void give_back(struct snapshots *snapshots, const struct request *request, struct held_snapshot held,
                      bool publishes)
{
    if (publishes)
        prefix_cache_insert(snapshots->pool.index, &request->keys[held.n_pages - 1], held.snapshot);
    page_pool_unref(snapshots->pool.pages, held.snapshot, value_of(snapshots, held.snapshot));
}

/* Makes the prompt's deepest snapshot within n_pages its tip, and the tips of its earlier turns spares. */
static void set_tip(struct snapshots *snapshots, const struct request *request, int32_t n_pages)
{
    for (bool is_deepest = true; n_pages > 0; n_pages--) {
        const int32_t snapshot = find(snapshots, request, n_pages);
        if (snapshot == NO_SNAPSHOT)
            continue;
        struct role *role = &snapshots->roles[snapshot];
        if (is_deepest ? !role->is_likely_hit : role->is_likely_hit && role->ends_prompt) {
            *role = (struct role){.is_likely_hit = is_deepest, .ends_prompt = true};
            page_pool_touch(snapshots->pool.pages, snapshot, value_of(snapshots, snapshot));
        }
        is_deepest = false;
    }
}

void snapshots_publish(struct snapshots *snapshots, struct request *request, int32_t position)
{
    const int32_t n_pages = position / PAGE_TOKENS;
    while (request->n_snapshots > 0 && request->snapshots[0].n_pages <= n_pages) {
        const struct held_snapshot held = let_go(request, 0);
        give_back(snapshots, request, held, held.n_pages > request->n_hit_pages);
    }
    if (position == tip_page(request) * PAGE_TOKENS)
        set_tip(snapshots, request, n_pages);
    if (position == request->n_prompt)
        snapshots_release(snapshots, request);
}

void snapshots_release(struct snapshots *snapshots, struct request *request)
{
    const bool is_resumable = request->n_planned < request->n_prompt && !request->is_uncacheable;
    while (request->n_snapshots > 0)
        give_back(snapshots, request, let_go(request, 0), false);
    if (request->checkpoint.snapshot != NO_SNAPSHOT)
        give_back(snapshots, request, request->checkpoint, is_resumable);
    request->checkpoint.snapshot = NO_SNAPSHOT;
    if (is_resumable && request->n_planned < tip_page(request) * PAGE_TOKENS)
        set_tip(snapshots, request, request->n_planned / PAGE_TOKENS);
}

bool snapshots_are_consistent(const struct snapshots *snapshots, const struct request_list *running)
{
    int32_t *n_users = calloc((size_t)snapshots->n_snapshots, sizeof(*n_users));
    if (!n_users)
        return false;
    for (const struct request *request = TAILQ_FIRST(running); request; request = TAILQ_NEXT(request, link)) {
        for (int32_t i = 0; i < request->n_snapshots; i++)
            n_users[request->snapshots[i].snapshot]++;
        if (request->checkpoint.snapshot != NO_SNAPSHOT)
            n_users[request->checkpoint.snapshot]++;
    }
    const bool is_consistent = tiered_pool_is_consistent(&snapshots->pool, n_users);
    free(n_users);
    return is_consistent;
}
