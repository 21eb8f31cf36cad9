/* Decode attention, dense and sparse: one new token per sequence, at the speed of reading its pages.
 * Work:  a row's pages are cut into splits by its own length alone. Each (row, KV head, split) leaves a
 * partial result, and a second kernel blends a head's splits in order. A decode row shares its blocks with no
 *        other, so FSA's order is here just one block to a split.
 * Grid:  fixed, so that a graph can replay it; blocks find their items from the lengths in device memory.
 * Warps: warp 4 loads pages into a ring. Warps 0-3 have the group's heads as mma's 16 rows. Each multiplies a
 *        quarter of a page's keys, they swap logits, and each then sums a quarter of the output's columns.
 * Check: tests/kernels, on lengths either side of a page boundary, and with padding rows. */
#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/hw/copy.cuh"
#include "kernels/cuda/ring.cuh"
#include "kernels/cuda/tune.cuh"

namespace
{

constexpr int MATH_WARPS = 4, MATH_THREADS = 128, THREADS = MATH_THREADS + 32;
constexpr int SLOTS = 3, BLOCKS_PER_SM = 2;
constexpr int MERGE_WAYS = 8, MERGE_THREADS = 16 * MERGE_WAYS;

template <int D>
struct alignas(1024) decode_shared {
    uint8_t pages[SLOTS][2 * kv_half_bytes(D)];
    float4 logits[2][2 * MATH_WARPS][32];
    ring_barriers<SLOTS> ring;
};

__host__ __device__ int most_splits(sparse_order order, int n_chosen)
{
    return order == SPARSE_ORDER_FSA ? MAX(64, 2 * n_chosen) : 64;
}

/* The pages that a row reads: the chosen ones, the first ones, and a run that ends with its own. */
struct row_plan {
    int position, n_chosen, n_first, n_pages, split_pages;

    __device__ row_plan(const attend_params &p, int row) : position(p.batch.positions[row])
    {
        const bool sparse = position >= p.sparsity.first_sparse;
        n_chosen = sparse ? p.sparsity.n_chosen : 0;
        n_first = sparse ? p.sparsity.init_blocks : 0;
        n_pages = n_chosen + n_first + (sparse ? p.sparsity.local_blocks : position / PAGE_TOKENS) + 1;
        /* Short splits spread one sequence over the chip; long ones keep the partial results small. */
        if (sparse && p.order == SPARSE_ORDER_FSA)
            split_pages = CEIL_DIV(n_pages, most_splits(p.order, n_chosen));
        else
            split_pages = max(n_pages <= 20 ? 2 : 3, CEIL_DIV(n_pages, 64));
    }

    __device__ int n_splits() const
    {
        return CEIL_DIV(n_pages, split_pages);
    }

    __device__ int block(int index, const int32_t *chosen) const
    {
        if (index < n_chosen)
            return chosen[index];
        return index < n_chosen + n_first ? index - n_chosen : position / PAGE_TOKENS - (n_pages - 1 - index);
    }
};

/* Of the first head of a group, in the partial results: [n_rows][n_kv_heads][most_splits][group]. */
__device__ __forceinline__ int64_t first_entry(const attend_params &p, int row, int kv_head, int split)
{
    return (int64_t(row * p.cache.n_kv_heads + kv_head) * most_splits(p.order, p.sparsity.n_chosen) + split) *
           (p.n_heads / p.cache.n_kv_heads);
}

/* Calls visit(plan, row, kv_head, split) for each of this block's items. */
template <typename Visit>
__device__ __forceinline__ void for_each_split(const attend_params &p, const Visit &visit)
{
    const int n_kv_heads = p.cache.n_kv_heads;
    const auto count = [&](int row) { return row_plan(p, row).n_splits() * n_kv_heads; };
    work_cursor work;
    for (int item = int(blockIdx.x); work.seek(item, p.batch.n_rows, count); item += int(gridDim.x))
        visit(row_plan(p, work.seq), work.seq, work.index % n_kv_heads, work.index / n_kv_heads);
}

template <int D>
__device__ void load_pages(decode_shared<D> &shared, const attend_params &p)
{
    const int lane = lane_index();
    ring_cursor at;
    for_each_split(p, [&](const row_plan &plan, int row, int kv_head, int split) {
        const int begin = split * plan.split_pages, end = min(begin + plan.split_pages, plan.n_pages);
        const int32_t *pages = pages_of(p.batch, row);
        const int32_t *chosen = p.chosen + (int64_t(kv_head) * p.batch.n_rows + row) * plan.n_chosen;
        /* Only the choice and the last page are this step's work: other pages need not wait for it. */
        if (begin < plan.n_chosen)
            grid_wait();
        for (int first = begin; first < end; first += 32) {
            const int mine = first + lane < end ? pages[plan.block(first + lane, chosen)] : 0;
            for (int index = first; index < min(first + 32, end); index++, at.advance(SLOTS)) {
                const int page = __shfl_sync(ALL_LANES, mine, index - first);
                if (index == plan.n_pages - 1)
                    grid_wait();
                if (lane == 0) {
                    shared.ring.wait_empty(at);
                    shared.ring.full[at.slot].arrive_expecting(sizeof shared.pages[0]);
                    bulk_load(shared.pages[at.slot], kv_block(p.cache, page, kv_head), sizeof shared.pages[0],
                              shared.ring.full[at.slot], l2_policy::stream);
                }
            }
        }
    });
}

/* All of a page's logits in every warp, of which each computes a quarter. */
template <int Steps>
__device__ __forceinline__ void share_logits(float (&s)[32], float4 (&exchange)[2 * MATH_WARPS][32],
                                             const uint32_t (&q)[Steps][4], const uint8_t *keys, int warp)
{
    float mine[8] = {};
    multiply_keys(mine, q, keys + warp * 16 * PANEL_ROW_BYTES);
    exchange[2 * warp][lane_index()] = make_float4(mine[0], mine[1], mine[2], mine[3]);
    exchange[2 * warp + 1][lane_index()] = make_float4(mine[4], mine[5], mine[6], mine[7]);
    barrier_sync(1, MATH_THREADS);
#pragma unroll
    for (int n = 0; n < 8; n++) {
        const float4 piece = exchange[n][lane_index()];
        s[4 * n] = piece.x, s[4 * n + 1] = piece.y, s[4 * n + 2] = piece.z, s[4 * n + 3] = piece.w;
    }
}

template <int D>
__device__ void attend_splits(decode_shared<D> &shared, const attend_params &p, const partials &out, int warp)
{
    const int lane = lane_index(), group = p.n_heads / p.cache.n_kv_heads;
    ring_cursor at;
    int turn = 0;
    for_each_split(p, [&](const row_plan &plan, int row, int kv_head, int split) {
        const int begin = split * plan.split_pages, end = min(begin + plan.split_pages, plan.n_pages);
        const int64_t entry = first_entry(p, row, kv_head, split);
        grid_wait();
        uint32_t q[D / 16][4];
        load_group(q, static_cast<const uint16_t *>(p.q) + (int64_t(row) * p.n_heads + kv_head * group) * D,
                   group);
        float o[D / 8] = {};
        online_softmax softmax;

        for (int index = begin; index < end; index++, at.advance(SLOTS), turn ^= 1) {
            float s[32];
            uint32_t weights[4][4];
            shared.ring.wait_full(at);
            share_logits(s, shared.logits[turn], q, shared.pages[at.slot], warp);
            if (index == plan.n_pages - 1) {
                mask_row<0, 32>(s, 0, plan.position % PAGE_TOKENS);
                mask_row<0, 32>(s, 1, plan.position % PAGE_TOKENS);
            }
            softmax.step<D>(s);
            pack_weights(weights, s);
            softmax.rescale(o);
            multiply_values(o, weights, shared.pages[at.slot] + kv_half_bytes(D), warp * D / MATH_WARPS);
            shared.ring.release(at.slot);
        }

#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int head = lane / 4 + 8 * half;
            const online_softmax::result result = softmax.finish(half);
            if (head >= group)
                continue;
            struct alignas(D / 8) {
                uint32_t pairs[D / 32];
            } vector;
#pragma unroll
            for (int n = 0; n < D / 32; n++)
                vector.pairs[n] =
                    pack_bf16(o[4 * n + 2 * half] * result.factor, o[4 * n + 2 * half + 1] * result.factor);
            *reinterpret_cast<decltype(vector) *>(out.outputs + (entry + head) * D +
                                                  kv_column(warp * D / MATH_WARPS + lane % 4 * 2)) = vector;
            if (warp == 0 && lane % 4 == 0)
                out.log_sums[entry + head] = result.log_sum;
        }
    });
}

template <int D>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    decode_kernel(const __grid_constant__ attend_params p, const partials out)
{
    auto &shared = shared_memory<decode_shared<D>>();
    const int warp = warp_index();
    grid_release();
    if (threadIdx.x == 0)
        shared.ring.init(MATH_WARPS);
    __syncthreads();
    if (warp < MATH_WARPS)
        attend_splits(shared, p, out, warp);
    else
        load_pages(shared, p);
}

/* A block per row and 128 columns. Each 16 threads blend every eighth split, and the first 16 then the rest.
 */
template <int D>
__global__ void __launch_bounds__(MERGE_THREADS)
    merge_kernel(const __grid_constant__ attend_params p, const partials in)
{
    auto &shared = shared_memory<blend[MERGE_WAYS][16]>();
    const int row = int(blockIdx.y), way = int(threadIdx.x) / 16, part = int(threadIdx.x) % 16;
    const int column = int(blockIdx.x) * SCALE_GROUP + part * 8, group = p.n_heads / p.cache.n_kv_heads;
    const int head = min(column / D, p.n_heads - 1);
    grid_release();
    const int n_mine = CEIL_DIV(row_plan(p, row).n_splits() - way, MERGE_WAYS);
    const int64_t entry = first_entry(p, row, head / group, way) + head % group;
    grid_wait();

    blend mean;
    mean.add<D>(in, entry, MERGE_WAYS * group, n_mine, column % D);
    shared[way][part] = mean;
    __syncthreads();
    if (threadIdx.x >= 32)
        return;

    mean = {};
#pragma unroll
    for (const auto &other : shared)
        mean.peak = fmaxf(mean.peak, other[part].peak);
#pragma unroll
    for (const auto &other : shared) {
        const float weight = fast_exp2(other[part].peak - mean.peak);
        mean.sum = fmaf(other[part].sum, weight, mean.sum);
#pragma unroll
        for (int e = 0; e < 8; e++)
            mean.x[e] = fmaf(other[part].x[e], weight, mean.x[e]);
    }
    mean.normalise();
    store_activations(p.out, row, column, mean.x, way == 0 && column < p.n_heads * D);
}

template <int D>
void launch_decode(cuda_device &device, const attend_params &p)
{
    const int n_rows = p.batch.n_rows, n_splits = most_splits(p.order, p.sparsity.n_chosen);
    workspace_cutter cutter(p.workspace);
    const partials splits = partials::take(cutter, size_t(n_rows) * p.n_heads * n_splits, D);
    const int most_items =
        n_rows * p.cache.n_kv_heads * MIN(n_splits, CEIL_DIV(p.batch.max_len, PAGE_TOKENS));
    device.launch<decode_kernel<D>>(
        {dim3(MIN(most_items, device.n_sms * BLOCKS_PER_SM)), THREADS, sizeof(decode_shared<D>)}, p, splits);
    device.launch<merge_kernel<D>>(
        {dim3(CEIL_DIV(p.n_heads * D, SCALE_GROUP), n_rows), MERGE_THREADS, sizeof(blend[MERGE_WAYS][16])}, p,
        splits);
}

} // namespace

size_t attend_decode_workspace_bytes(const attention_limits &limits)
{
    workspace_cutter cutter(nullptr);
    partials::take(
        cutter, size_t(limits.max_decode_rows) * limits.n_heads * most_splits(limits.order, limits.n_chosen),
        limits.head_dim);
    return cutter.size_bytes;
}

void attend_decode(cuda_device &device, const attend_params &p)
{
    if (p.cache.head_dim == 64)
        launch_decode<64>(device, p);
    else
        launch_decode<128>(device, p);
}
