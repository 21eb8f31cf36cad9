/* Decode attention, dense, windowed and sparse: one new token per sequence, at the speed of reading its pages.
 * There are three ways to share out the work of decode.cuh, and all give the same bits.
 * Short: with few and short rows, one kernel does everything, or all but prepare() for a run. A cluster has a row
 *        and KV head, each of its blocks a split, and they merge through shared memory.
 * Few:   a block takes one split at a time, and a second kernel merges them.
 *        From 32 rows times KV heads on, the queries are prepared once, by a kernel of their own.
 * Many:  a block takes a whole run of splits at a time.
 * Grid:  fixed, so that a graph can replay it; blocks find their items from the lengths in device memory.
 *        It has as many blocks as fit at once: with fewer or more, large batches are slower.
 * Check: tests/kernels, on lengths either side of a page boundary, and with padding rows. */
#include "kernels/cuda/sm90/attention/decode.cuh"

namespace
{

constexpr int THREADS = DECODE_MATH_THREADS + 32;

template <int D, kv_format Format, int Halves>
__device__ __forceinline__ decode_shared<D, Format, Halves> &set_up_ring()
{
    auto &shared = shared_memory<decode_shared<D, Format, Halves>>();
    if (threadIdx.x == 0)
        shared.ring.init(DECODE_WARPS);
    __syncthreads();
    return shared;
}

template <int D, bool Fused, kv_format Format, int Halves, bool Packed>
__global__ void __launch_bounds__(THREADS, (decode_shared<D, Format, Halves>::BLOCKS_PER_SM))
    decode_kernel(const __grid_constant__ decode_params p, const partials out)
{
    if constexpr (!Fused)
        grid_release();
    auto &shared = set_up_ring<D, Format, Halves>();
    const int warp = warp_index();
    if (warp == DECODE_WARPS) {
        ring_cursor at;
        return for_each_item<Packed>(p,
                                     [&](const decode_item &item) { load_item<Fused>(shared, at, p, item); });
    }
    decode_math<D, Fused, Format, Halves, Packed> math(shared, warp);
    for_each_item<Packed>(p, [&](const decode_item &item) {
        math.begin(p, item);
        partial<D / 16> result[2] = {};
        if constexpr (Fused) {
            math.attend_split(result, item.plan, item.begin);
        } else {
            softmax_merge<D / 16> run[2];
            for (int first = item.begin; first < item.end; first += item.plan.split_pages) {
                math.attend_split(result, item.plan, first);
#pragma unroll
                for (int half = 0; half < Halves && item.plan.by_runs; half++)
                    run[half].add(result[half]);
            }
#pragma unroll
            for (int half = 0; half < Halves && item.plan.by_runs; half++)
                result[half] = run[half].rounded();
        }
        const int64_t entry = first_entry(p, item.row, item.kv_head, item.index);
        math.store({out.outputs + entry * D, out.log_sums + entry}, result, p, item,
                   int(first_entry(p, 1, 0, 0)));
        math.end(p, item);
    });
}

/* Merges 8 of a group's columns, from the shared memory of the cluster's blocks. */
template <int D, kv_format Format, int Halves>
__device__ __forceinline__ softmax_merge<8> merge_cluster(decode_shared<D, Format, Halves> &shared,
                                                          int n_splits, int column)
{
    partial<8> splits[SHORT_ROW_SPLITS];
#pragma unroll
    for (int i = 0; i < SHORT_ROW_SPLITS; i++) {
        const auto *twin = cluster_twin(&shared, min(i, n_splits - 1));
        splits[i] = {*reinterpret_cast<const bf16_vector<8> *>(&twin->heads[column / D][column % D]),
                     twin->log_sums[column / D]};
    }
    softmax_merge<8> runs;
#pragma unroll
    for (int first = 0; first < SHORT_ROW_SPLITS && first < n_splits; first += MIN_RUN_SPLITS) {
        softmax_merge<8> run;
#pragma unroll
        for (int i = first; i < first + MIN_RUN_SPLITS && i < n_splits; i++)
            run.add(splits[i]);
        runs.add(run.rounded());
    }
    return runs;
}

/* Grid: (split, KV head, row). The cluster's blocks deal out the groups of 128 columns, 16 threads to each. */
template <int D, bool Fused, kv_format Format, int Halves>
__global__ void __launch_bounds__(THREADS, (decode_shared<D, Format, Halves>::BLOCKS_PER_SM))
    short_kernel(const __grid_constant__ decode_params p)
{
    if constexpr (!Fused)
        grid_release();
    auto &shared = set_up_ring<D, Format, Halves>();
    const decode_item item(p, int(blockIdx.z), int(blockIdx.y), int(blockIdx.x));
    const int warp = warp_index(), width = p.group() * D;
    const auto column_of = [&](int thread) {
        return (thread / 16 * SHORT_ROW_SPLITS + item.index) * FP8_BLOCK + thread % 16 * 8;
    };
    const int column = column_of(int(threadIdx.x)), out_column = item.kv_head * width + column;

    uint4 gates = {};
    if (warp == DECODE_WARPS) {
        ring_cursor at;
        load_item<Fused>(shared, at, p, item);
    } else if (item.begin < item.end) {
        decode_math<D, Fused, Format, Halves> math(shared, warp);
        partial<D / 16> result[2];
        math.begin(p, item);
        gates = load_gates(p, item.row, out_column, column < width);
        math.attend_split(result, item.plan, item.begin);
        sync_math_warps();
        math.store({shared.heads[0], shared.log_sums}, result, p, item);
        math.end(p, item);
    } else {
        grid_wait();
        grid_release();
        gates = load_gates(p, item.row, out_column, column < width);
    }
    __syncwarp();
    cluster_sync();
    if (column_of(32 * warp) < width)
        store_output<D>(p, item.row, out_column,
                        merge_cluster(shared, item.plan.n_splits, min(column, width - 8)), gates,
                        column < width);
    cluster_sync_relaxed();
}

template <int D, bool Fused, kv_format Format, int Halves, bool Packed = false>
void launch_splits(cuda_device &device, const decode_params &p)
{
    static_assert(sizeof(decode_shared<D, Format, Halves>) <=
                  MAX_SHARED_BYTES / (decode_shared<D, Format, Halves>::BLOCKS_PER_SM));
    const partials splits = take_splits(p);
    const dim3 grid(
        MIN(most_decode_items(p), device.n_sms * (decode_shared<D, Format, Halves>::BLOCKS_PER_SM)));
    device.launch<decode_kernel<D, Fused, Format, Halves, Packed>>(
        {grid, THREADS, sizeof(decode_shared<D, Format, Halves>)}, p, splits);
    merge_splits(device, p, splits);
}

/* A window's first and last pages may both be partly hidden. An FP8 group must lie within one KV head. */
bool fits_clusters(const decode_params &p)
{
    const bool is_short =
        p.batch.max_len <= SHORT_DECODE_LEN || (p.window && p.window <= SHORT_DECODE_LEN - PAGE_TOKENS);
    return is_short && !has_many_rows(p) && !p.chosen && p.group() * p.cache.head_dim % FP8_BLOCK == 0;
}

/* A window or a choice gives each row its own pages, and pooling is done by each row's own last item. */
bool can_pack_runs(const decode_params &p)
{
    return p.batch.runs && !p.window && !p.chosen && !p.unpooled.pooled;
}

template <int D, bool Fused, kv_format Format, int Halves>
void launch_halves(cuda_device &device, const decode_params &p)
{
    if constexpr (D <= 256) {
        const dim3 clusters(SHORT_ROW_SPLITS, p.cache.n_kv_heads, p.batch.n_rows);
        if (fits_clusters(p))
            return device.launch<short_kernel<D, Fused, Format, Halves>>(
                {clusters, THREADS, sizeof(decode_shared<D, Format, Halves>), SHORT_ROW_SPLITS}, p);
        if constexpr (!Fused && Halves == 1) {
            if (can_pack_runs(p))
                return launch_splits<D, false, Format, 2, true>(device, p);
        }
    }
    launch_splits<D, Fused, Format, Halves>(device, p);
}

template <bool Fused>
void launch_decode(cuda_device &device, const decode_params &p)
{
    const auto launch = [&](auto dim, auto format) {
        p.group() <= 8 ? launch_halves<dim, Fused, format, 1>(device, p)
                       : launch_halves<dim, Fused, format, 2>(device, p);
    };
    if constexpr (Fused)
        with_page_layout<PAGED_HEAD_DIMS>(p.cache, launch);
    else
        with_page_layout(p.cache, launch);
}

} // namespace

void attend_decode(cuda_device &device, const attend_params &attend)
{
    launch_decode<false>(device, {attend, {}, {}});
}

/* The rows of a run read each other's keys, which takes a kernel's end in between. */
void prepare_and_attend_decode(cuda_device &device, const prepare_params &prepare,
                               const attend_params &attend)
{
    check_prepare(prepare);
    if (!has_many_rows(attend) && !attend.batch.runs && !prepare.queries_only &&
        is_head_dim<PAGED_HEAD_DIMS>(attend.cache.head_dim))
        return launch_decode<true>(device, {attend, prepare, {}});

    /* Pooling a run's keys would take a third kernel, and nothing in this step reads them. */
    prepare_params first = prepare;
    const bool defers_pooling = attend.batch.runs && !prepare.queries_only;
    if (defers_pooling)
        first.cache.pooled = nullptr;
    cuda_prepare(&device.base, &first);
    launch_decode<false>(device, {attend, {}, defers_pooling ? prepare.cache : kv_cache{}});
}
