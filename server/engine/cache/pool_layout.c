/* --kv-cache-tokens is the size of each pool that keeps whole sequences. Beside such a pool, a window's pool is
 * sized by need: a window for each request that may run, a step's prompt tokens, and a share for cached
 * prefixes. Windowed layers are often the many and the wide, so that need can exceed the device. They then get
 * half of the memory, or less where that saves the context from being cut. */
#include "server/engine/cache/pool_layout.h"

enum { NOMINAL_PAGES_PER_CACHED_PAGE = 4, MAX_SNAPSHOTS = 1024 };

/* A transfer of this size is long beside its launch: a larger one is no faster, and one of 4 MiB is 15% slower. */
enum { TRANSFER_BYTES = 16 << 20, MAX_HOST_UNITS = 1 << 24 };
enum { HOST_PAGE_BYTES_PER_SNAPSHOT_BYTE = 3 };

/* The most of the usable memory that running requests' states, snapshots, and both together get by default. */
#define STATE_SHARE 0.25
#define SNAPSHOT_SHARE 0.2
#define STATE_AND_SNAPSHOT_SHARE 0.4

struct sizer {
    const struct cache_layout *cache;
    const struct engine_limits *limits;
    struct pool_layout unsized;
    bool has_full_pool;
};

double pool_size_bytes(const struct pool_shape *pool, const struct cache_layout *cache)
{
    return pool->group == NO_CACHE_GROUP ? 0
                                         : (double)cache->groups[pool->group].unit_size_bytes * pool->n_pages;
}

double pool_layout_size_bytes(const struct pool_layout *layout, const struct cache_layout *cache)
{
    double size_bytes = 0;
    for (int32_t i = 0; i < layout->n_pools; i++)
        size_bytes += pool_size_bytes(&layout->pools[i], cache);
    return size_bytes;
}

bool pool_layout_fits(const struct pool_layout *layout, int32_t max_len)
{
    for (int32_t i = 0; i < layout->n_pools; i++)
        if (layout->pools[i].n_pages < pool_pages_needed(&layout->pools[i], max_len))
            return false;
    return true;
}

static struct sizer new_sizer(const struct cache_layout *cache, const struct engine_limits *limits)
{
    struct sizer sizer = {.cache = cache, .limits = limits};
    struct pool_layout *layout = &sizer.unsized;
    for (int32_t i = 0; i < cache->n_groups; i++) {
        const struct cache_group *group = &cache->groups[i];
        if (group->kind == CACHE_STATE)
            continue;
        bool slides = group->kind == CACHE_WINDOW && group->window < limits->max_model_len;
        layout->pools[layout->n_pools++] =
            (struct pool_shape){.group = i, .window = slides ? group->window : 0};
        sizer.has_full_pool |= !slides;
    }
    if (layout->n_pools == 0)
        layout->pools[layout->n_pools++] = (struct pool_shape){.group = NO_CACHE_GROUP};
    return sizer;
}

/* The layout in which the windows beside a full pool have this share, from 0 to 1, of their need. At 0 they
 * have room for one sequence and a step's prompt tokens. */
static struct pool_layout lay_out(const struct sizer *sizer, int32_t n_nominal_pages, double share)
{
    const struct engine_limits *limits = sizer->limits;
    struct pool_layout layout = sizer->unsized;
    layout.n_nominal_pages = n_nominal_pages;
    for (struct pool_shape *pool = layout.pools; pool < layout.pools + layout.n_pools; pool++) {
        pool->n_pages = n_nominal_pages;
        if (pool->window == 0 || !sizer->has_full_pool)
            continue;
        double n_per_sequence =
            pool_pages_needed(pool, limits->max_model_len) + 1; /* Admission spares one. */
        int32_t n_per_step = limits->max_num_batched_tokens / PAGE_TOKENS;
        int32_t n_cached = n_nominal_pages / NOMINAL_PAGES_PER_CACHED_PAGE;
        double least = MIN(n_per_sequence + n_per_step, n_nominal_pages);
        double most = MIN(n_per_sequence * limits->max_num_seqs + n_per_step + n_cached, n_nominal_pages);
        pool->n_pages = (int32_t)(least + (most - least) * share);
    }
    return layout;
}

/* The layout with the largest windows that keep it within max_bytes, or else with the smallest. */
static struct pool_layout lay_out_within(const struct sizer *sizer, int32_t n_nominal_pages, double max_bytes)
{
    struct pool_layout least = lay_out(sizer, n_nominal_pages, 0), most = lay_out(sizer, n_nominal_pages, 1);
    double least_bytes = pool_layout_size_bytes(&least, sizer->cache);
    double most_bytes = pool_layout_size_bytes(&most, sizer->cache);
    if (most_bytes <= max_bytes)
        return most;
    if (least_bytes >= max_bytes)
        return least;
    return lay_out(sizer, n_nominal_pages, (max_bytes - least_bytes) / (most_bytes - least_bytes));
}

static double full_pools_bytes(const struct sizer *sizer, int32_t n_nominal_pages)
{
    struct pool_layout layout = sizer->unsized;
    for (int32_t i = 0; i < layout.n_pools; i++)
        layout.pools[i].n_pages = layout.pools[i].window == 0 ? n_nominal_pages : 0;
    return pool_layout_size_bytes(&layout, sizer->cache);
}

/* The most nominal pages that fit, if the windows may take window_ratio times the full pools' memory. */
static int32_t n_fitting_pages(const struct sizer *sizer, double spare_bytes, double window_ratio)
{
    int32_t low = 0, high = spare_bytes > 0 ? MAX_POOL_PAGES : 0;
    while (low < high) {
        int32_t n_pages = high - (high - low) / 2;
        struct pool_layout layout =
            lay_out_within(sizer, n_pages, full_pools_bytes(sizer, n_pages) * (1 + window_ratio));
        if (pool_layout_size_bytes(&layout, sizer->cache) <= spare_bytes)
            low = n_pages;
        else
            high = n_pages - 1;
    }
    return low;
}

struct pool_layout pool_layout_plan(const struct cache_layout *cache, const struct engine_limits *limits,
                                    double spare_bytes)
{
    const struct sizer sizer = new_sizer(cache, limits);
    if (limits->kv_cache_tokens == 0) {
        int32_t n_context_pages =
            MIN(CEIL_DIV(limits->max_model_len, PAGE_TOKENS), n_fitting_pages(&sizer, spare_bytes, 0));
        return lay_out_within(&sizer, MAX(n_fitting_pages(&sizer, spare_bytes, 1), n_context_pages),
                              spare_bytes);
    }
    /* Where every layer has a window, room for one window is all that the whole context costs. */
    int32_t n_pages = (int32_t)CEIL_DIV(limits->kv_cache_tokens, PAGE_TOKENS);
    for (int32_t i = 0; i < sizer.unsized.n_pools; i++)
        if (!sizer.has_full_pool && sizer.unsized.pools[i].window > 0)
            n_pages = MAX(n_pages, pool_pages_needed(&sizer.unsized.pools[i], limits->max_model_len));
    return lay_out_within(&sizer, n_pages, MAX(spare_bytes, 2 * full_pools_bytes(&sizer, n_pages)));
}

/* Recurrent state is set aside for every request that may run, so by default no more run than fit its share. */
void pool_layout_plan_states(struct engine_limits *limits, bool has_default_seqs, double n_fitting_states)
{
    const double max_running = STATE_SHARE * n_fitting_states;
    if (has_default_seqs)
        limits->max_num_seqs = (int32_t)MIN(limits->max_num_seqs, MAX(max_running, 1));
    const double n_left =
        STATE_AND_SNAPSHOT_SHARE * n_fitting_states - MIN(limits->max_num_seqs, max_running);
    if (limits->n_snapshots == 0)
        limits->n_snapshots = (int32_t)MIN(MIN(n_left, SNAPSHOT_SHARE * n_fitting_states), MAX_SNAPSHOTS);
}

/* The host tier */

struct host_shape host_shape_within(const struct cache_group *group, double size_bytes)
{
    size_t unit_size_bytes = 0;
    for (int32_t i = 0; i < group->n_planes; i++)
        unit_size_bytes += ROUND_UP(group->planes[i].size_bytes, OFFLOAD_ALIGNMENT_BYTES);
    if (unit_size_bytes == 0 || size_bytes < (double)unit_size_bytes)
        return (struct host_shape){0};
    const int32_t n_units = (int32_t)MIN(size_bytes / (double)unit_size_bytes, MAX_HOST_UNITS);
    const int32_t n_per_transfer = (int32_t)MIN(MAX(TRANSFER_BYTES / unit_size_bytes, 1), MAX_OFFLOAD_UNITS);
    return (struct host_shape){n_units, MIN(n_units, n_per_transfer), unit_size_bytes};
}

void pool_layout_plan_host(struct pool_layout *layout, const struct cache_layout *cache,
                           const struct engine_limits *limits)
{
    const struct cache_group *states = cache_state_group(cache);
    const double pages_bytes = pool_layout_size_bytes(layout, cache);
    double snapshots_bytes = states ? (double)states->unit_size_bytes * limits->n_snapshots : 0;
    if (pages_bytes > 0) /* A snapshot is of no use without all the pages before it. */
        snapshots_bytes = MIN(snapshots_bytes, pages_bytes / HOST_PAGE_BYTES_PER_SNAPSHOT_BYTE);
    const double ratio = limits->kv_offloading_gib * 0x1p30 / MAX(pages_bytes + snapshots_bytes, 1);
    for (struct pool_shape *pool = layout->pools; pool < layout->pools + layout->n_pools; pool++)
        if (pool->group != NO_CACHE_GROUP)
            pool->host = host_shape_within(&cache->groups[pool->group], ratio * pool_size_bytes(pool, cache));
    if (states)
        layout->host_snapshots = host_shape_within(states, ratio * snapshots_bytes);
}

size_t pool_layout_staging_size_bytes(const struct pool_layout *layout)
{
    size_t most = 0;
    for (int32_t p = 0; p <= layout->n_pools; p++) {
        const struct host_shape *host =
            p < layout->n_pools ? &layout->pools[p].host : &layout->host_snapshots;
        most = MAX(most, host->unit_size_bytes * (size_t)host->max_transfer_units);
    }
    return most;
}
