/* Each pool has its own index of cached pages, under the same keys. A hit of n pages needs pages 0 to n - 1 of
 * a full pool, only the last window of them in a window's pool, and a snapshot at n if there is state. */
#include "server/engine/cache/cache_manager.h"

#include <assert.h>
#include <stdlib.h>

#include "server/engine/cache/snapshots.h"

/* Another question on the same document parts from a prompt within so many pages of its end. */
enum { QUESTION_PAGES = 8 };

struct pool {
    struct pool_shape shape;
    struct tiered_pool tiers;
    int32_t n_chunk_pages; /* What admission leaves idle for prefill chunks that reach past their window. */
};

struct cache_manager {
    struct pool pools[MAX_POOLS];
    int32_t n_pools, n_nominal_pages;
    struct snapshots *snapshots; /* NULL unless cached pages need a recurrent state to go with them. */
    struct tiered_pool *tiers[SNAPSHOT_POOL + 1]; /* Those of the pools and the snapshots, or NULL. */
    bool has_host_tier;
};

struct cache_manager *cache_manager_new(const struct pool_layout *layout, const struct engine_limits *limits)
{
    assert(pool_layout_fits(layout, limits->max_model_len));
    struct cache_manager *manager = malloc(sizeof(*manager));
    if (!manager)
        return NULL;
    *manager = (struct cache_manager){
        .n_pools = layout->n_pools,
        .n_nominal_pages = layout->n_nominal_pages,
        .snapshots =
            limits->n_snapshots > 0
                ? snapshots_new(limits->n_snapshots, limits->max_num_batched_tokens, &layout->host_snapshots)
                : NULL,
        .has_host_tier = pool_layout_staging_size_bytes(layout) > 0,
    };
    bool is_complete = manager->snapshots || limits->n_snapshots == 0;
    manager->tiers[SNAPSHOT_POOL] = manager->snapshots ? snapshots_pool(manager->snapshots) : NULL;
    for (int32_t p = 0; p < layout->n_pools; p++) {
        const struct pool_shape *shape = &layout->pools[p];
        struct pool *pool = &manager->pools[p];
        pool->shape = *shape;
        if (shape->window > 0)
            pool->n_chunk_pages = MIN(limits->max_num_batched_tokens / PAGE_TOKENS, shape->n_pages / 4);
        const int32_t n_reserve =
            pool_pages_needed(shape, limits->max_model_len) + pool->n_chunk_pages + limits->max_num_seqs;
        manager->tiers[p] = &pool->tiers;
        is_complete &= tiered_pool_init(&pool->tiers, shape->n_pages, &shape->host, n_reserve);
    }
    if (is_complete)
        return manager;
    cache_manager_free(manager);
    return NULL;
}

void cache_manager_free(struct cache_manager *manager)
{
    if (!manager)
        return;
    for (int32_t p = 0; p < manager->n_pools; p++)
        tiered_pool_free(&manager->pools[p].tiers);
    snapshots_free(manager->snapshots);
    free(manager);
}

/* Matching. It leaves what tiered_pool_find() says of each page in the request's held pages. */

static bool is_found(int32_t page, bool looks_on_host)
{
    return looks_on_host ? page != NO_PAGE : page >= 0;
}

static int32_t match_full(const struct pool *pool, const struct page_key *keys, int32_t n_pages,
                          bool looks_on_host, int32_t *pages)
{
    for (int32_t i = 0; i < n_pages; i++) {
        pages[i] = tiered_pool_find(&pool->tiers, &keys[i]);
        if (!is_found(pages[i], looks_on_host))
            return i;
    }
    return n_pages;
}

/* The longest prefix, up to n_pages, whose last window is cached. */
static int32_t match_window(const struct pool *pool, const struct page_key *keys, int32_t n_pages,
                            bool looks_on_host, int32_t *pages)
{
    for (int32_t i = n_pages - 1; i >= pool_first_page(&pool->shape, n_pages * PAGE_TOKENS); i--) {
        pages[i] = tiered_pool_find(&pool->tiers, &keys[i]);
        if (!is_found(pages[i], looks_on_host))
            n_pages = i;
    }
    return n_pages;
}

static int32_t match(const struct cache_manager *manager, struct request *request, int32_t n_pages,
                     bool looks_on_host)
{
    const struct page_key *keys = request->keys;
    for (int32_t p = 0; p < manager->n_pools; p++)
        if (manager->pools[p].shape.window == 0)
            n_pages = match_full(&manager->pools[p], keys, n_pages, looks_on_host, request->held[p].pages);
    request->n_branch_pages = n_pages;

    /* A shorter prefix needs another window and another snapshot, so this goes on until all agree. */
    const struct tiered_pool *snapshots = manager->tiers[SNAPSHOT_POOL];
    do {
        request->n_hit_pages = n_pages;
        for (int32_t p = 0; p < manager->n_pools; p++)
            if (manager->pools[p].shape.window > 0)
                n_pages =
                    match_window(&manager->pools[p], keys, n_pages, looks_on_host, request->held[p].pages);
        while (snapshots && n_pages > 0 &&
               !is_found(tiered_pool_find(snapshots, &keys[n_pages - 1]), looks_on_host))
            n_pages--;
    } while (n_pages < request->n_hit_pages);
    return n_pages;
}

int32_t cache_manager_match(struct cache_manager *manager, struct request *request, int32_t max_pages)
{
    request->n_device_hit_pages = match(manager, request, max_pages, false);
    return manager->has_host_tier ? match(manager, request, max_pages, true) : request->n_device_hit_pages;
}

/* Admission */

static struct page_range pages_to_start(const struct pool *pool, const struct request *request)
{
    int32_t first = pool_first_page(&pool->shape, request->n_hit_pages * PAGE_TOKENS);
    return (struct page_range){
        first, first + pool_pages_needed(&pool->shape, request->n_tokens - first * PAGE_TOKENS)};
}

/* Whether a pool has n_needed units for a request, the n_hits that it has found under these keys included. */
static enum admission admit_to(struct tiered_pool *tiers, int32_t n_needed, const int32_t *hits,
                               const struct page_key *keys, int32_t n_hits)
{
    int32_t n_idle_needed = n_needed, n_takeable_needed = n_needed;
    for (int32_t i = 0; i < n_hits; i++) {
        if (hits[i] == PAGE_ON_ITS_WAY)
            return ADMISSION_AFTER_LOAD;
        n_idle_needed -= hits[i] >= 0 && page_pool_n_users(tiers->pages, hits[i]) > 0;
        n_takeable_needed -= hits[i] >= 0 && !tiered_pool_is_takeable(tiers, hits[i]);
    }
    if (n_idle_needed > page_pool_n_idle(tiers->pages))
        return ADMISSION_LACKS_ROOM;
    if (n_takeable_needed <= tiered_pool_n_takeable(tiers))
        return ADMISSION_NOW;
    tiered_pool_want(tiers, n_takeable_needed);
    for (int32_t i = n_hits - 1; i >= 0; i--) /* Those copies must not evict what this request is to load. */
        tiered_pool_touch_host(tiers, &keys[i]);
    return ADMISSION_LACKS_ROOM;
}

/* A request cannot start without room for the snapshot that it is to load. For one that it will take, it waits
 * only for a copy to the host. */
static enum admission admit_to_snapshots(struct tiered_pool *tiers, const struct request *request)
{
    const int32_t n_hits = request->n_hit_pages > 0;
    const struct page_key *key = &request->keys[request->n_hit_pages - n_hits];
    const int32_t hit = n_hits > 0 ? tiered_pool_find(tiers, key) : NO_PAGE;
    if (hit == PAGE_ON_HOST || hit == PAGE_ON_ITS_WAY)
        return admit_to(tiers, 1, &hit, key, 1);
    const bool awaits_copy = tiered_pool_n_takeable(tiers) == 0 && tiered_pool_has_transfers(tiers);
    return awaits_copy ? ADMISSION_LACKS_ROOM : ADMISSION_NOW;
}

enum admission cache_manager_admit(struct cache_manager *manager, const struct request *request,
                                   int32_t n_running)
{
    for (int32_t p = 0; p < manager->n_pools; p++) {
        struct pool *pool = &manager->pools[p];
        const struct page_range range = pages_to_start(pool, request);
        const int32_t n_spare = n_running > 0 ? n_running + pool->n_chunk_pages : 0;
        const enum admission admission =
            admit_to(&pool->tiers, range.end - range.first + n_spare, request->held[p].pages + range.first,
                     request->keys + range.first, request->n_hit_pages - range.first);
        if (admission != ADMISSION_NOW)
            return admission;
    }
    return manager->snapshots ? admit_to_snapshots(manager->tiers[SNAPSHOT_POOL], request) : ADMISSION_NOW;
}

/* Takes pages up to `end`, or as many as may be taken. */
static void take_pages(struct pool *pool, struct held_pages *held, int32_t end)
{
    while (held->end < end && tiered_pool_n_takeable(&pool->tiers) > 0)
        held->pages[held->end++] = tiered_pool_take(&pool->tiers);
}

/* The hits on the device are held first, so that no load evicts one. */
void cache_manager_start(struct cache_manager *manager, struct request *request)
{
    for (int32_t p = 0; p < manager->n_pools; p++) {
        struct pool *pool = &manager->pools[p];
        struct held_pages *held = &request->held[p];
        struct page_range range = pages_to_start(pool, request);
        held->first = held->first_unmapped = range.first;
        held->end = request->n_hit_pages;
        for (int32_t i = held->first; i < held->end; i++)
            if (held->pages[i] != PAGE_ON_HOST)
                page_pool_ref(pool->tiers.pages, held->pages[i]);
        for (int32_t i = held->first; i < held->end; i++)
            if (held->pages[i] == PAGE_ON_HOST)
                held->pages[i] = tiered_pool_load(&pool->tiers, &request->keys[i], request);
        take_pages(pool, held, range.end);
    }
    if (manager->snapshots)
        snapshots_start(manager->snapshots, request);
}

/* Giving pages back */

static bool is_in_last_window(const struct pool *pool, int32_t index, int32_t n_pages)
{
    return index < n_pages && index >= pool_first_page(&pool->shape, n_pages * PAGE_TOKENS);
}

/* Later prompts are likely to resume near this one's end, where it resumed, where it left the cached ones, and where its
 * prefill was cut short. The other pages of a window's pool are evicted first, or one long prompt would flush every conversation. */
static enum page_value value_of(const struct pool *pool, const struct request *request, int32_t index)
{
    int32_t question = MAX(request->n_keys - QUESTION_PAGES, 0);
    bool is_likely = index >= pool_first_page(&pool->shape, question * PAGE_TOKENS) ||
                     is_in_last_window(pool, index, request->n_hit_pages) ||
                     is_in_last_window(pool, index, request->n_branch_pages) ||
                     is_in_last_window(pool, index, request->n_planned / PAGE_TOKENS);
    return is_likely ? PAGE_LIKELY_HIT : PAGE_UNLIKELY_HIT;
}

static void give_back(struct pool *pool, const struct request *request, int32_t index, int32_t page)
{
    bool is_cached = prefix_cache_contains(pool->tiers.index, page);
    page_pool_unref(pool->tiers.pages, page, is_cached ? value_of(pool, request, index) : PAGE_UNCACHED);
    if (is_cached || pool->shape.window == 0 || index >= request->n_keys ||
        value_of(pool, request, index) != PAGE_LIKELY_HIT)
        return;
    /* A window is of use only whole, so an older copy of this page must last as long as its neighbours. */
    int32_t copy = prefix_cache_find(pool->tiers.index, &request->keys[index]);
    if (copy != NO_PAGE)
        page_pool_touch(pool->tiers.pages, copy, PAGE_LIKELY_HIT);
}

/* A prompt's pages that leave the window are cached before their step has run, which is safe as steps run in order. */
static void slide_window(struct pool *pool, const struct request *request, struct held_pages *held,
                         int32_t position)
{
    for (; held->first < pool_first_page(&pool->shape, position); held->first++) {
        if (held->first < request->n_keys && !request->is_prefilled)
            prefix_cache_insert(pool->tiers.index, &request->keys[held->first], held->pages[held->first]);
        tiered_pool_mark_busy(&pool->tiers, held->pages[held->first], request->last_step);
        give_back(pool, request, held->first, held->pages[held->first]);
    }
}

void cache_manager_slide_windows(struct cache_manager *manager, struct request *request)
{
    for (int32_t p = 0; p < manager->n_pools; p++)
        slide_window(&manager->pools[p], request, &request->held[p], request->n_planned);
}

/* What survives eviction should be of use: the start of a prompt in a full pool, and its end in a window's. */
void cache_manager_release(struct cache_manager *manager, struct request *request)
{
    for (int32_t p = 0; p < manager->n_pools; p++) {
        struct pool *pool = &manager->pools[p];
        struct held_pages *held = &request->held[p];
        while (held->first < held->end) {
            int32_t index = pool->shape.window > 0 ? held->first++ : --held->end;
            give_back(pool, request, index, held->pages[index]);
        }
    }
    if (manager->snapshots)
        snapshots_release(manager->snapshots, request);
}

/* Planning a step */

int32_t cache_manager_grow(struct cache_manager *manager, struct request *request, int32_t n_tokens)
{
    for (int32_t p = 0; p < manager->n_pools; p++) {
        take_pages(&manager->pools[p], &request->held[p], CEIL_DIV(n_tokens, PAGE_TOKENS));
        n_tokens = MIN(n_tokens, request->held[p].end * PAGE_TOKENS);
    }
    return n_tokens;
}

int32_t cache_manager_next_stop(const struct cache_manager *manager, const struct request *request,
                                int32_t position)
{
    return manager->snapshots ? snapshots_next_stop(manager->snapshots, request, position) : INT32_MAX;
}

void cache_manager_begin_segment(struct cache_manager *manager, struct segment *segment)
{
    struct request *request = segment->request;
    segment->restored = segment->saved = NO_SNAPSHOT;
    if (manager->snapshots && segment->is_first && segment->position > 0)
        segment->restored = request->snapshots[0].snapshot;
    for (int32_t p = 0; p < manager->n_pools; p++) {
        struct held_pages *held = &request->held[p];
        segment->new_pages[p] = (struct page_range){held->first_unmapped, held->end};
        held->first_unmapped = held->end;
    }
}

void cache_manager_end_segment(struct cache_manager *manager, struct segment *segment)
{
    struct request *request = segment->request;
    if (manager->snapshots && !segment_decodes(segment))
        segment->saved = snapshots_take(manager->snapshots, request, segment->position, segment_end(segment));
    cache_manager_slide_windows(manager, request);
}

/* Results */

/* The prompt's last chunk goes over all its pages again, in case the cache has been reset since they were new. */
void cache_manager_publish(struct cache_manager *manager, const struct segment *segment)
{
    struct request *request = segment->request;
    const int32_t end = segment_end(segment);
    const int32_t first_page = end < request->n_prompt ? segment->position / PAGE_TOKENS : 0;
    for (int32_t p = 0; p < manager->n_pools; p++) {
        const struct held_pages *held = &request->held[p];
        for (int32_t i = MAX(first_page, held->first); i < MIN(end / PAGE_TOKENS, request->n_keys); i++)
            prefix_cache_insert(manager->pools[p].tiers.index, &request->keys[i], held->pages[i]);
    }
    if (manager->snapshots)
        snapshots_publish(manager->snapshots, request, end);
}

void cache_manager_forget(struct cache_manager *manager, const struct request *request)
{
    for (int32_t p = 0; p <= SNAPSHOT_POOL; p++)
        if (manager->tiers[p])
            tiered_pool_forget(manager->tiers[p], request->keys, request->n_keys);
}

void cache_manager_forget_all(struct cache_manager *manager)
{
    for (int32_t p = 0; p <= SNAPSHOT_POOL; p++)
        if (manager->tiers[p])
            tiered_pool_forget_all(manager->tiers[p]);
}

/* The host tier */

bool cache_manager_has_transfers(const struct cache_manager *manager)
{
    for (int32_t p = 0; p <= SNAPSHOT_POOL; p++)
        if (manager->tiers[p] && tiered_pool_has_transfers(manager->tiers[p]))
            return true;
    return false;
}

bool cache_manager_plan_transfer(struct cache_manager *manager, uint64_t n_completed_steps,
                                 struct transfer *transfer)
{
    for (enum transfer_kind kind = 0; kind < N_TRANSFER_KINDS; kind++) {
        for (transfer->pool = 0; transfer->pool <= SNAPSHOT_POOL; transfer->pool++) {
            struct tiered_pool *tiers = manager->tiers[transfer->pool];
            if (tiers && tiered_pool_plan_transfer(tiers, kind, n_completed_steps, transfer))
                return true;
        }
    }
    return false;
}

void cache_manager_complete_transfer(struct cache_manager *manager, const struct transfer *transfer)
{
    tiered_pool_complete_transfer(manager->tiers[transfer->pool], transfer);
}

void cache_manager_add_stats(const struct cache_manager *manager, struct engine_stats *stats)
{
    for (const struct pool *pool = manager->pools; pool < manager->pools + manager->n_pools; pool++) {
        const int64_t n_used = (int64_t)tiered_pool_n_used(&pool->tiers) * manager->n_nominal_pages;
        stats->n_used_pages = MAX(stats->n_used_pages, (int32_t)CEIL_DIV(n_used, pool->shape.n_pages));
    }
    for (int32_t p = 0; p <= SNAPSHOT_POOL; p++)
        if (manager->tiers[p])
            tiered_pool_add_stats(manager->tiers[p], &stats->offload);
}

/* The integrity check */

static bool count_users(const struct pool *pool, const struct request *request, const struct held_pages *held,
                        int32_t *n_users)
{
    if (held->first != pool_first_page(&pool->shape, request->n_planned) ||
        held->end * PAGE_TOKENS < request->n_planned)
        return false;
    for (int32_t i = held->first; i < held->end; i++) {
        int32_t page = held->pages[i];
        n_users[page]++;
        bool is_shared =
            page_pool_n_users(pool->tiers.pages, page) > 1 || prefix_cache_contains(pool->tiers.index, page);
        if (is_shared && i >= MIN(request->n_keys, request->n_planned / PAGE_TOKENS))
            return false;
    }
    return true;
}

bool cache_manager_is_consistent(const struct cache_manager *manager, const struct request_list *running)
{
    bool is_consistent = !manager->snapshots || snapshots_are_consistent(manager->snapshots, running);
    for (int32_t p = 0; is_consistent && p < manager->n_pools; p++) {
        const struct pool *pool = &manager->pools[p];
        int32_t *n_users = calloc((size_t)pool->shape.n_pages, sizeof(*n_users));
        is_consistent = n_users;
        for (const struct request *request = TAILQ_FIRST(running); is_consistent && request;
             request = TAILQ_NEXT(request, link))
            is_consistent = count_users(pool, request, &request->held[p], n_users);
        is_consistent = is_consistent && tiered_pool_is_consistent(&pool->tiers, n_users);
        free(n_users);
    }
    return is_consistent;
}
