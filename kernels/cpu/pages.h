/* The order within the CPU device's pages, and how attention's operations walk a batch.
 * For each KV head, as the right side of a product wants them:
 *   kv      keys [head_dim][PAGE_TOKENS], then values [head_dim / STRIP][PAGE_TOKENS][STRIP];
 *           in FP8, each of the two is followed by its scales [PAGE_TOKENS]
 *   pooled  fine windows [head_dim][FINE_PER_PAGE], then the coarse window [head_dim] */
#pragma once
#include <assert.h>
#include <math.h>
#include <string.h>

#include "kernels/cpu/cpu.h"
#include "kernels/numeric.h"

static_assert((int)PAGE_TOKENS == STRIP, "a page of keys is one strip");

/* A head that is deeper than a product is taken in slices of MAX_DEPTH elements. */
enum { MAX_PAGED_HEAD_DIM = 512, MAX_HEAD_SLICES = MAX_PAGED_HEAD_DIM / MAX_DEPTH };

/* One KV head of one sequence. */
struct head_pages {
    const struct kv_cache *cache;
    const int32_t *pages;
    int32_t kv_head;
};

static inline struct head_pages head_pages(const struct kv_cache *cache, const struct batch *batch,
                                           int32_t row, int32_t kv_head)
{
    const int32_t *pages = batch->page_table + (size_t)batch->row_slots[row] * batch->page_table_stride;
    return (struct head_pages){cache, pages, kv_head};
}

static inline size_t head_page_index(const struct head_pages *head, int32_t block)
{
    return (size_t)head->pages[block] * head->cache->n_kv_heads + head->kv_head;
}

/* The keys or the values of one page and KV head. */
struct page_half {
    char *data;
    float *scales; /* NULL in bf16. */
    enum dtype type;
};

static inline struct page_half page_half(const struct head_pages *head, int32_t block, bool of_values)
{
    const struct kv_cache *cache = head->cache;
    const struct kv_traits *traits = kv_format_traits(cache->format);
    const size_t size_bytes = PAGE_TOKENS * kv_row_size_bytes(cache->format, cache->head_dim);
    char *data = (char *)cache->kv + (2 * head_page_index(head, block) + of_values) * size_bytes;
    float *scales = traits->scale_bytes ? (float *)(data + size_bytes) - PAGE_TOKENS : NULL;
    return (struct page_half){data, scales, traits->element};
}

static inline struct page_half page_keys(const struct head_pages *head, int32_t block)
{
    return page_half(head, block, false);
}

static inline struct page_half page_values(const struct head_pages *head, int32_t block)
{
    return page_half(head, block, true);
}

/* Where the half's keys go on with element `dim` of the head, or where its strip of values from there starts. */
static inline void *half_from(const struct page_half *half, int dim)
{
    return half->data + (size_t)dim * PAGE_TOKENS * dtype_size_bytes(half->type);
}

/* Reads back the key or the value at a position. */
static inline void load_cached(float *x, const struct head_pages *head, bool of_values, int32_t position)
{
    const struct page_half half = page_half(head, position / PAGE_TOKENS, of_values);
    const int token = position % PAGE_TOKENS;
    for (int i = 0; i < head->cache->head_dim; i++) {
        const int at = of_values ? (i - i % STRIP + token) * STRIP + i % STRIP : i * PAGE_TOKENS + token;
        x[i] = half.scales ? e3m4_to_float(half.data[at]) * half.scales[token]
                           : bf16_to_float(((const uint16_t *)half.data)[at]);
    }
}

static inline uint16_t *page_fine(const struct head_pages *head, int32_t block)
{
    return (uint16_t *)head->cache->pooled +
           head_page_index(head, block) * (FINE_PER_PAGE + 1) * head->cache->head_dim;
}

static inline uint16_t *page_coarse(const struct head_pages *head, int32_t block)
{
    return page_fine(head, block) + FINE_PER_PAGE * head->cache->head_dim;
}

/* The query heads of one KV head, over rows [row, row + n_rows): at most TILE_ROWS queries. */
struct tile {
    int32_t row, n_rows, kv_head, group;
};

static inline int32_t rows_per_tile(const struct batch *batch, int32_t group)
{
    return batch->kind == ROWS_DECODE ? 1 : TILE_ROWS / group;
}

static inline int64_t count_tiles(const struct kv_cache *cache, const struct batch *batch, int32_t n_heads)
{
    assert(cache->head_dim % STRIP == 0 && cache->head_dim <= MAX_PAGED_HEAD_DIM);
    assert(n_heads % cache->n_kv_heads == 0 && n_heads / cache->n_kv_heads <= TILE_ROWS);
    return (int64_t)CEIL_DIV(batch->n_rows, rows_per_tile(batch, n_heads / cache->n_kv_heads)) *
           cache->n_kv_heads;
}

/* Later rows have more to do, so they come first. */
static inline struct tile tile_at(const struct kv_cache *cache, const struct batch *batch, int32_t n_heads,
                                  int64_t index)
{
    const int32_t group = n_heads / cache->n_kv_heads, size = rows_per_tile(batch, group);
    const int32_t n_tiles = CEIL_DIV(batch->n_rows, size), row = (n_tiles - 1 - index % n_tiles) * size;
    return (struct tile){row, MIN(size, batch->n_rows - row), index / n_tiles, group};
}

/* Takes from the front of `rest` the rows that lie in one page, all before position `cut` or none. */
static inline struct tile take_run(struct tile *rest, const struct batch *batch, int32_t cut)
{
    const int32_t *positions = batch->positions + rest->row;
    struct tile run = *rest;
    run.n_rows = 1; /* Sequences start on page boundaries, so that test parts them too. */
    while (run.n_rows < rest->n_rows && positions[run.n_rows] % PAGE_TOKENS != 0 &&
           positions[run.n_rows] != cut)
        run.n_rows++;
    rest->row += run.n_rows;
    rest->n_rows -= run.n_rows;
    return run;
}

/* Widens a tile's queries, row by row, and applies the softmax's scale. Each slice takes TILE_ROWS of dst. */
static inline void load_queries(const struct cpu_loops *loops, float dst[][MAX_DEPTH], const uint16_t *q,
                                const struct kv_cache *cache, const struct tile *tile)
{
    for (int i = 0; i < tile->n_rows * tile->group; i++) {
        size_t first_head =
            ((size_t)(tile->row + i / tile->group) * cache->n_kv_heads + tile->kv_head) * tile->group;
        const uint16_t *head = q + (first_head + i % tile->group) * cache->head_dim;
        for (int first = 0; first < cache->head_dim; first += MAX_DEPTH)
            loops->widen(dst[first / MAX_DEPTH * TILE_ROWS + i], head + first, DTYPE_BF16,
                         MIN(cache->head_dim - first, MAX_DEPTH), 1 / sqrtf(cache->head_dim));
    }
}

/* Multiplies the first n_tokens of each row by the scales of the half, if it has any. */
static inline void apply_scales(float rows[][MAX_DEPTH], int n_rows, const struct page_half *half,
                                int n_tokens)
{
    for (int i = 0; half->scales && i < n_rows; i++)
        for (int token = 0; token < n_tokens; token++)
            rows[i][token] *= half->scales[token];
}

/* The logits of queries from load_queries() against a strip of keys. */
static inline void score_keys(const struct cpu_loops *loops, float logits[][MAX_DEPTH], float q[][MAX_DEPTH],
                              int n_queries, const struct page_half *keys, int head_dim)
{
    for (int i = 0; i < n_queries; i++)
        memset(logits[i], 0, STRIP * sizeof(float));
    for (int first = 0; first < head_dim; first += MAX_DEPTH)
        loops->multiply(&(struct product){.out = logits,
                                          .a = q + first / MAX_DEPTH * TILE_ROWS,
                                          .b = half_from(keys, first),
                                          .b_type = keys->type,
                                          .n_rows = n_queries,
                                          .depth = MIN(head_dim - first, MAX_DEPTH),
                                          .scale = 1});
    apply_scales(logits, n_queries, keys, STRIP);
}

/* The running state of a softmax: `sum` adds up exp(logit - max). */
struct softmax {
    float max, sum;
};

/* Turns the first n_visible of a strip of logits into exp(logit - max), and the others into 0.
 * Returns the factor by which earlier weights have shrunk. */
static inline float softmax_add(const struct cpu_loops *loops, struct softmax *softmax, float *logits,
                                int n_visible)
{
    for (int i = MAX(n_visible, 0); i < STRIP; i++)
        logits[i] = -INFINITY;
    float max = loops->largest(logits, STRIP), factor = 1;
    if (max > softmax->max) {
        factor = expf(softmax->max - max);
        softmax->max = max;
    }
    softmax->sum = softmax->sum * factor + loops->exponentiate(logits, STRIP, softmax->max);
    return factor;
}
