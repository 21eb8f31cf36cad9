/* From the QKV projection to queries, cache pages and pooled keys.
 * Grid:  (row, KV head). A block has the group's query heads, its key and its value.
 * Lanes: head_dim / 16 to a head. Each has 8 elements, and their partners in the rotation.
 * Pool:  a lone decode row's block pools the windows that it completes. In a prompt or a run those have keys from
 *        other blocks, so a second kernel pools them.
 * Order: grid_release() follows grid_wait(), so that attention may read older pages before its own wait. */
#include "kernels/cuda/common/attention/append.cuh"
#include "kernels/cuda/common/ops.cuh"
#include "kernels/cuda/hw/async.cuh"

namespace
{

constexpr int threads_for(int group, int head_dim)
{
    return ROUND_UP((group + 2) * head_dim / 16, 32);
}

template <int HeadDim>
constexpr bool CAN_POOL = HeadDim <= PAGED_HEAD_DIMS[ARRAY_LEN(PAGED_HEAD_DIMS) - 1];

/* Whether the row zeroes the values after its own: the last of a sequence's rows, if they open its page. A chunk of
 * a prompt always does. */
__device__ __forceinline__ bool zeroes_page(const batch &batch, int row, const place &at)
{
    if (batch.kind == ROWS_PREFILL)
        return row == batch.n_rows - 1 || batch.positions[row + 1] != at.position + 1;
    const decode_run run = batch.runs ? batch.runs[row] : decode_run{row, 1, 0, 0};
    return row == run.first_row + run.n_rows - 1 && at.token == run.n_rows - 1;
}

/* Decode's bounds leave it the registers to keep its set-up, which would otherwise be redone after the wait. */
template <int HeadDim, bool Decode, kv_format Format>
__global__ void __launch_bounds__(threads_for(MAX_GQA_GROUP, HeadDim), Decode ? 1 : 0)
    prepare_kernel(const __grid_constant__ prepare_params p, int group)
{
    const int row = int(blockIdx.x), kv_head = int(blockIdx.y), n_threads = int(blockDim.x);
    constexpr int HALF_BYTES = kv_half_bytes(HeadDim, Format);
    head_part<HeadDim, Format> part(p, group, int(threadIdx.x));
    const uint16_t *source = part.source(p, row, kv_head, group);
    const auto load_head = [&] {
        grid_wait();
        grid_release();
        part.load(source);
    };

    /* In decode the set-up, addresses included, hides behind the kernel before. In prefill it hides behind the loads. */
    if constexpr (!Decode)
        load_head();
    const place at(p.batch, row);
    uint8_t *keys = kv_block<Format>(p.cache, at.page, kv_head), *values = keys + HALF_BYTES;
    const bool pools =
        Decode && CAN_POOL<HeadDim> && p.cache.pooled && !p.batch.runs && ends_a_window(at.position);
    if (pools && threadIdx.x == 0) {
        prefetch_l2(keys, HALF_BYTES);
        prefetch_l2(kv_block<Format>(p.cache, at.previous_page, kv_head), HALF_BYTES);
    }
    const bool zeroes = Format == KV_BF16 && zeroes_page(p.batch, row, at);
    uint16_t *queries = static_cast<uint16_t *>(p.q) + (int64_t(row) * p.n_heads + kv_head * group) * HeadDim;
    uint4 *targets[2];
#pragma unroll
    for (int h = 0; h < 2; h++)
        targets[h] = part.is_query ? part.in_rows(queries, h) : part.in_page(keys, values, at.token, h);
    part.load_weights(p);
    auto &table = shared_memory<rotation<HeadDim>>();
    make_rotation(table, p, at.position, n_threads);
    __syncthreads();
    if constexpr (Decode)
        load_head();

    part.transform(p, table);
#pragma unroll
    for (int h = 0; h < 2 && part.head < (Format == KV_BF16 ? group + 2 : group); h++)
        *targets[h] = part.vectors[h];
    if constexpr (Format == KV_FP8)
        part.store_in_page(keys, values, at.token);
    if (zeroes)
        zero_later_values<HeadDim>(values, at.token, n_threads);
    if (pools) {
        __syncthreads();
        pool_windows<HeadDim, Format>(p.cache, at, kv_head, int(threadIdx.x), n_threads);
    }
}

/* For queries_only. The lanes that would have the key and the value are padding. */
template <int HeadDim>
__global__ void __launch_bounds__(threads_for(MAX_GQA_GROUP, HeadDim))
    queries_kernel(const __grid_constant__ prepare_params p, int group)
{
    const int row = int(blockIdx.x), kv_head = int(blockIdx.y);
    head_part<HeadDim> part(p, group, int(threadIdx.x));
    auto &table = shared_memory<rotation<HeadDim>>();
    if (part.is_query)
        part.load_weights(p);
    make_rotation(table, p, p.batch.positions[row], int(blockDim.x));
    __syncthreads();
    grid_wait();
    grid_release();
    if (part.is_query)
        part.load(part.source(p, row, kv_head, group));
    part.transform(p, table);
    part.store_in_rows(static_cast<uint16_t *>(p.q) + (int64_t(row) * p.n_heads + kv_head * group) * HeadDim,
                       group);
}

/* Grid: (block_rows rows, KV head). Prompts start on pages, so at most one of FINE_STRIDE rows ends a window.
 * Runs start anywhere, and get a block for each row. */
template <int HeadDim, kv_format Format>
__global__ void __launch_bounds__(HeadDim)
    pool_kernel(const __grid_constant__ prepare_params p, int block_rows)
{
    const int first_row = int(blockIdx.x) * block_rows, row = first_row + lane_index() % block_rows;
    const unsigned ends =
        __ballot_sync(ALL_LANES, row < p.batch.n_rows && ends_a_window(p.batch.positions[row]));
    const place at(p.batch, first_row + max(__ffs(ends) - 1, 0));
    grid_wait();
    grid_release();
    if (ends)
        pool_windows<HeadDim, Format>(p.cache, at, int(blockIdx.y), int(threadIdx.x), HeadDim);
}

template <int HeadDim, kv_format Format>
void launch_prepare(cuda_device &gpu, const prepare_params &p)
{
    const int n_rows = p.batch.n_rows, n_kv_heads = p.cache.n_kv_heads, group = p.n_heads / n_kv_heads;
    const launch_shape shape = {dim3(n_rows, n_kv_heads), threads_for(group, HeadDim),
                                sizeof(rotation<HeadDim>)};
    if (p.queries_only)
        return gpu.launch<queries_kernel<HeadDim>>(shape, p, group);
    const bool is_decode = p.batch.kind == ROWS_DECODE;
    if (is_decode)
        gpu.launch<prepare_kernel<HeadDim, true, Format>>(shape, p, group);
    else
        gpu.launch<prepare_kernel<HeadDim, false, Format>>(shape, p, group);
    const int block_rows = is_decode ? 1 : FINE_STRIDE;
    if constexpr (CAN_POOL<HeadDim>) {
        if (p.cache.pooled && (!is_decode || p.batch.runs))
            gpu.launch<pool_kernel<HeadDim, Format>>(
                {dim3(CEIL_DIV(n_rows, block_rows), n_kv_heads), HeadDim}, p, block_rows);
    }
}

} // namespace

void cuda_prepare(device *base, const prepare_params *params)
{
    const prepare_params &p = *params;
    check_prepare(p);
    with_page_layout(p.cache,
                     [&](auto dim, auto format) { launch_prepare<dim, format>(cuda_device::of(base), p); });
}
