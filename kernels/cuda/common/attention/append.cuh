/* The parts of prepare(): from a row of the QKV projection to its queries, its place in a page, and the pooled
 * keys that it completes. A function that takes n_threads is called by that many, from the block's first on. */
#pragma once
#include <assert.h>

#include "kernels/cuda/common/attention/fp8.cuh"
#include "kernels/cuda/common/rotation.cuh"
#include "kernels/ops/attention.h"

constexpr int FINE_STRIDE = PAGE_TOKENS / FINE_PER_PAGE;
constexpr int FINE_TOKENS = 2 * FINE_STRIDE, COARSE_TOKENS = 2 * PAGE_TOKENS;

inline void check_prepare(const prepare_params &p)
{
    assert(p.batch.n_rows > 0 && p.n_unrotated % 64 == 0);
    assert(p.n_heads % p.cache.n_kv_heads == 0 && p.n_heads / p.cache.n_kv_heads <= MAX_GQA_GROUP);
    assert(p.qkv.type == DTYPE_BF16 && p.k_column % 64 == 0 && p.v_column % 64 == 0);
    assert(p.queries_only || (p.q_norm ? p.k_norm != nullptr : !p.k_norm && !p.v_norm));
}

/* Where a row goes in the cache. */
struct place {
    int position, token; /* In the sequence, and in the page. */
    int page, previous_page;

    __device__ place(const batch &rows, int row)
        : position(rows.positions[row]), token(position % PAGE_TOKENS)
    {
        const int32_t *pages = rows.page_table + int64_t(rows.row_slots[row]) * rows.page_table_stride;
        page = pages[position / PAGE_TOKENS];
        previous_page = pages[max(position / PAGE_TOKENS - 1, 0)];
    }
};

__device__ __forceinline__ bool ends_a_window(int position)
{
    return (position + 1) % FINE_STRIDE == 0 && position + 1 >= FINE_TOKENS;
}

template <int HeadDim>
__device__ __forceinline__ void make_rotation(rotation<HeadDim> &table, const prepare_params &p, int position,
                                              int n_threads)
{
    if (p.inv_freq)
        make_rotation(table, p.inv_freq, (HeadDim - p.n_unrotated) / 2, p.rope_scale, position, n_threads);
}

/* A lane's part of one head. Heads are numbered within a KV head: its queries, its key, its value. Later ones
 * are padding, since whole warps call the methods. */
template <int HeadDim, kv_format Format = KV_BF16>
struct head_part {
    static constexpr int LANES = HeadDim / 16;
    int head;
    bool is_query, is_key, is_value, turns;
    int elements[2]; /* Where the two vectors start in the head. Four neighbouring lanes have a run of 32. */
    uint4 vectors[2] = {};
    float weights[2][8] = {};

    head_part() = default;

    __device__ head_part(const prepare_params &p, int group, int lane)
        : head(lane / LANES), is_query(head < group), is_key(head == group), is_value(head == group + 1)
    {
        const int n_pairs = (HeadDim - p.n_unrotated) / 2, first = lane % LANES * 8;
        turns = first < n_pairs;
        elements[0] = turns ? first : first + n_pairs;
        elements[1] = first + (turns ? n_pairs : HeadDim / 2);
    }

    __device__ void load_weights(const prepare_params &p)
    {
        const float *norm = is_query ? p.q_norm : is_value && p.v_norm ? p.v_norm : p.k_norm;
#pragma unroll
        for (int h = 0; h < 2 && p.q_norm; h++)
            load_floats(weights[h], norm + elements[h]);
    }

    __device__ const uint16_t *source(const prepare_params &p, int row, int kv_head, int group) const
    {
        const int column = is_query ? (kv_head * group + head) * HeadDim
                                    : (is_key ? p.k_column : p.v_column) + kv_head * HeadDim;
        return element_at<uint16_t>(p.qkv, row, column);
    }

    __device__ void load(const uint16_t *source)
    {
#pragma unroll
        for (int h = 0; h < 2 && (is_query || is_key || is_value); h++)
            vectors[h] = *reinterpret_cast<const uint4 *>(source + elements[h]);
    }

    /* Normalises the head, rotates a query or a key, and puts a key or a value into the order of a bf16 page. */
    __device__ void transform(const prepare_params &p, const rotation<HeadDim> &table)
    {
        float x[2][8];
        unpack_bf16(x[0], vectors[0]);
        unpack_bf16(x[1], vectors[1]);
        if (p.q_norm)
            normalise<HeadDim>(x, weights, p.norm_eps);
        if (p.inv_freq && turns && !is_value)
            rotate(x, table, elements[0]);
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const uint4 plain = is_value && !p.v_norm ? vectors[h] : pack_bf16(x[h]),
                        paged = transpose_quad(plain);
            vectors[h] = is_query || Format == KV_FP8 ? plain : paged;
        }
    }

    /* Where a vector goes among heads that lie end to end. Indexed by elements, nvcc 13.0 splits its store in four. */
    __device__ uint4 *in_rows(uint16_t *rows, int h) const
    {
        return reinterpret_cast<uint4 *>(rows) + unsigned(head * HeadDim + elements[h]) / 8;
    }

    /* The same in a bf16 page. */
    __device__ uint4 *in_page(uint8_t *keys, uint8_t *values, int token, int h) const
    {
        return reinterpret_cast<uint4 *>((is_key ? keys : values) + kv_offset(token, kv_column(elements[h])));
    }

    /* The first n_heads heads. */
    __device__ void store_in_rows(uint16_t *rows, int n_heads) const
    {
#pragma unroll
        for (int h = 0; h < 2 && head < n_heads; h++)
            *in_rows(rows, h) = vectors[h];
    }

    __device__ void store_in_page(uint8_t *keys, uint8_t *values, int token) const
    {
        if constexpr (Format == KV_FP8) {
            store_fp8_row<HeadDim>(is_key ? keys : values, token, vectors, elements, is_key || is_value);
        } else {
#pragma unroll
            for (int h = 0; h < 2 && (is_key || is_value); h++)
                *in_page(keys, values, token, h) = vectors[h];
        }
    }
};

template <int HeadDim>
__device__ __forceinline__ void zero_later_values(uint8_t *values, int token, int n_threads)
{
    for (int offset = (token + 1) * PANEL_ROW_BYTES + int(threadIdx.x) * 16; offset < KV_PANEL_BYTES;
         offset += n_threads * 16) {
#pragma unroll
        for (int panel = 0; panel < HeadDim / 64; panel++)
            *reinterpret_cast<uint4 *>(values + panel * KV_PANEL_BYTES + offset) = uint4{};
    }
}

/* These two add two elements of FINE_TOKENS keys, in token order. Tokens below 0 are those of the previous page. */

__device__ __forceinline__ void sum_bf16_keys(float2 &sum, const uint8_t *keys, const uint8_t *previous,
                                              int first, int element)
{
    uint32_t pairs[FINE_TOKENS];
#pragma unroll
    for (int i = 0; i < FINE_TOKENS; i++) {
        const int run = first + i / FINE_STRIDE * FINE_STRIDE; /* A run lies within one page. */
        const uint8_t *rows = (run < 0 ? previous + KV_PANEL_BYTES : keys) + run * PANEL_ROW_BYTES;
        pairs[i] = *reinterpret_cast<const uint32_t *>(rows + kv_offset(i % FINE_STRIDE, element));
    }
#pragma unroll
    for (const uint32_t pair : pairs) {
        sum.x += unpack_bf16(pair).x;
        sum.y += unpack_bf16(pair).y;
    }
}

template <int HeadDim>
__device__ __forceinline__ void sum_fp8_keys(float2 &sum, const uint8_t *keys, const uint8_t *previous,
                                             int first, int element)
{
#pragma unroll
    for (int i = 0; i < FINE_TOKENS; i++) {
        const int run = first + i / FINE_STRIDE * FINE_STRIDE;
        const int token = (run & (PAGE_TOKENS - FINE_STRIDE)) + i % FINE_STRIDE;
        const float2 pair = load_cached_pair<HeadDim, KV_FP8>(run < 0 ? previous : keys, token, element);
        sum.x += pair.x;
        sum.y += pair.y;
    }
}

/* For a row that ends a window. A thread sums two elements of one window. `thread` numbers those that call it. */
template <int HeadDim, kv_format Format>
__device__ __forceinline__ void pool_windows(const kv_cache &cache, const place &at, int kv_head, int thread,
                                             int n_threads)
{
    const uint8_t *keys = kv_block<Format>(cache, at.page, kv_head),
                  *previous = kv_block<Format>(cache, at.previous_page, kv_head);
    const int end = at.token + 1, n_windows = end == PAGE_TOKENS && at.position >= PAGE_TOKENS ? 2 : 1;
    for (int task = thread; task < n_windows * HeadDim / 2; task += n_threads) {
        const bool coarse = task >= HeadDim / 2;
        const int element = 2 * task % HeadDim, n_tokens = coarse ? COARSE_TOKENS : FINE_TOKENS;
        float2 sum = {};
#pragma unroll 1
        for (int first = end - n_tokens; first < end; first += FINE_TOKENS) {
            if constexpr (Format == KV_FP8)
                sum_fp8_keys<HeadDim>(sum, keys, previous, first, element);
            else
                sum_bf16_keys(sum, keys, previous, first, element);
        }
        const float share = coarse ? 1.0F / COARSE_TOKENS : 1.0F / FINE_TOKENS;
        uint16_t *mean = pooled_row(cache, at.page, kv_head, coarse ? COARSE_ROW : at.token / FINE_STRIDE);
        *reinterpret_cast<uint32_t *>(mean + element) = pack_bf16(sum.x * share, sum.y * share);
    }
}
