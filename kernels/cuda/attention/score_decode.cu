/* InfLLM-v2's block scores for decode rows, with each sequence spread over the whole chip.
 * The first kernel sums each head's coarse weights, a part of 128 windows to a block. The second adds up the
 * parts, weighs the fine windows of 32 pages and pools them into 31 scores.
 * A warp multiplies the group's heads by 16 windows that go straight from memory to registers. Old windows
 * are not this step's work, so a block's first loads are in flight before the kernel ahead of it ends. Check:
 * tests/kernels, after appending token by token. */
#include "kernels/cuda/attention/attention.cuh"

namespace
{

constexpr int WARPS = 8, THREADS = 32 * WARPS, BLOCKS_PER_SM = 2;
constexpr int PART_WINDOWS = 16 * WARPS, RUN_PAGES = 16 / FINE_PER_PAGE * WARPS;

struct part_sums {
    float (*log_sums)[MAX_GQA_GROUP]; /* [n_rows][n_kv_heads][most_parts] */
    int most_parts;
};

constexpr int most_parts(int max_len)
{
    return CEIL_DIV(max_len, PAGE_TOKENS * PART_WINDOWS);
}

__device__ __forceinline__ int coarse_windows(int position)
{
    return (position + 1) / PAGE_TOKENS - 1;
}

/* Calls visit(row, position, kv_head, index) for this block's items, of which a sparse row has
 * count(position) for each KV head. */
template <typename Count, typename Visit>
__device__ __forceinline__ void for_each_item(const score_blocks_params &p, const Count &count,
                                              const Visit &visit)
{
    const int n_kv_heads = p.cache.n_kv_heads;
    const auto count_row = [&](int row) {
        const int position = p.batch.positions[row];
        return position < p.sparsity.first_sparse ? 0 : count(position) * n_kv_heads;
    };
    work_cursor work;
    for (int item = int(blockIdx.x); work.seek(item, p.batch.n_rows, count_row); item += int(gridDim.x))
        visit(work.seq, p.batch.positions[work.seq], work.index % n_kv_heads, work.index / n_kv_heads);
    if (blockIdx.x == 0)
        grid_wait(); /* Even with no sparse row, this kernel must not end before those ahead of it. */
}

/* s = q * windows^T: row g + 8 h of `windows` becomes column g of the h-th group of 8. */
template <int Steps>
__device__ __forceinline__ void multiply_windows(float (&s)[8], const score_blocks_params &p, int row,
                                                 int kv_head, const uint32_t (&windows)[Steps][4])
{
    const int group = p.n_heads / p.cache.n_kv_heads;
    uint32_t q[Steps][4];
    load_group(
        q, static_cast<const uint16_t *>(p.q) + (int64_t(row) * p.n_heads + kv_head * group) * (16 * Steps),
        group);
#pragma unroll
    for (int k = 0; k < Steps; k++) {
        mma_bf16(&s[0], q[k], windows[k][0], windows[k][2]);
        mma_bf16(&s[4], q[k], windows[k][1], windows[k][3]);
    }
}

/* log2(2^a + 2^b). One of them may be -inf. */
__device__ __forceinline__ float add_logs(float a, float b)
{
    const float top = fmaxf(a, b);
    return top == -INFINITY ? top : top + fast_log2(1 + fast_exp2(fminf(a, b) - top));
}

template <int D>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    coarse_kernel(const __grid_constant__ score_blocks_params p, const part_sums out)
{
    auto &shared = shared_memory<float[WARPS][MAX_GQA_GROUP]>();
    const int warp = warp_index(), lane = lane_index();
    grid_release();
    const auto count = [](int position) { return CEIL_DIV(coarse_windows(position), PART_WINDOWS); };
    for_each_item(p, count, [&](int row, int position, int kv_head, int part) {
        const int last = coarse_windows(position) - 1, first = part * PART_WINDOWS + warp * 16;
        const int32_t *pages = pages_of(p.batch, row);
        if ((position + 1) % PAGE_TOKENS == 0 && first + 15 >= last)
            grid_wait(); /* This token completes the last window. */
        uint32_t windows[D / 16][4];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int page = pages[min(first + lane / 4 + 8 * half, last) + 1];
            load_fragment_row(windows, half, pooled_row(p.cache, page, kv_head, COARSE_ROW));
        }
        grid_wait();

        float s[8] = {};
        multiply_windows(s, p, row, kv_head, windows);
        mask_row<0, 8>(s, 0, last - first);
        mask_row<0, 8>(s, 1, last - first);
        online_softmax softmax;
        softmax.step<D>(s);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float log_sum = softmax.finish(half).log_sum;
            if (lane % 4 == 0)
                shared[warp][lane / 4 + 8 * half] = first <= last ? log_sum : -INFINITY;
        }
        __syncthreads();
        if (threadIdx.x < MAX_GQA_GROUP * WARPS) {
            const float mine = shared[threadIdx.x % WARPS][threadIdx.x / WARPS], top = lanes_max<WARPS>(mine);
            const float log_sum = top + fast_log2(lanes_sum<WARPS>(fast_exp2(mine - top)));
            if (threadIdx.x % WARPS == 0)
                out.log_sums[(row * p.cache.n_kv_heads + kv_head) * out.most_parts + part]
                            [threadIdx.x / WARPS] = log_sum;
        }
        __syncthreads();
    });
}

/* log2 of a head's normaliser. Four lanes share the parts. */
__device__ __forceinline__ float add_parts(const float (*log_sums)[MAX_GQA_GROUP], int n_parts, int head)
{
    float total = -INFINITY;
    for (int first = lane_index() % 4; first < n_parts; first += 16) {
        float parts[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            parts[i] = first + 4 * i < n_parts ? log_sums[first + 4 * i][head] : -INFINITY;
        total = add_logs(total, add_logs(add_logs(parts[0], parts[1]), add_logs(parts[2], parts[3])));
    }
    const float top = lanes_max<4>(total);
    return top + fast_log2(lanes_sum<4>(fast_exp2(total - top)));
}

struct page_scores {
    float best[RUN_PAGES], first[RUN_PAGES]; /* Of a page's four windows. */
};

template <int D>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    fine_kernel(const __grid_constant__ score_blocks_params p, const part_sums in)
{
    auto &shared = shared_memory<page_scores>();
    const int warp = warp_index(), lane = lane_index(), group = p.n_heads / p.cache.n_kv_heads;
    grid_release();
    const auto candidates_end = [&](int position) {
        return position / PAGE_TOKENS - p.sparsity.local_blocks;
    };
    const auto count = [&](int position) {
        return CEIL_DIV(candidates_end(position) - p.sparsity.init_blocks, RUN_PAGES - 1);
    };
    for_each_item(p, count, [&](int row, int position, int kv_head, int run) {
        const int first_block = p.sparsity.init_blocks + run * (RUN_PAGES - 1),
                  end = candidates_end(position);
        /* In this order, the lanes of column pair c end up with the four windows of the warp's page c. */
        const int page = pages_of(p.batch, row)[min(first_block + 4 * warp + lane / 8, end)];
        uint32_t windows[D / 16][4];
#pragma unroll
        for (int half = 0; half < 2; half++)
            load_fragment_row(windows, half, pooled_row(p.cache, page, kv_head, 2 * half + lane / 4 % 2));
        grid_wait();

        float s[8] = {}, sums[FINE_PER_PAGE] = {};
        multiply_windows(s, p, row, kv_head, windows);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int head = lane / 4 + 8 * half;
            const float log_sum =
                add_parts(in.log_sums + (row * p.cache.n_kv_heads + kv_head) * in.most_parts,
                          CEIL_DIV(coarse_windows(position), PART_WINDOWS), head);
#pragma unroll
            for (int r = 0; r < FINE_PER_PAGE; r++)
                sums[r] += head < group
                               ? fast_exp2(fmaf(s[r / 2 * 4 + 2 * half + r % 2], LOGIT_SCALE<D>, -log_sum))
                               : 0;
        }
#pragma unroll
        for (float &sum : sums)
            sum = fmaxf(lanes_sum<8, 4>(sum), 0); /* NaN becomes 0. */
        if (lane < 4) {
            const float first = first_block + 4 * warp + lane == 0 ? 0 : sums[0]; /* There is no window -1. */
            shared.first[4 * warp + lane] = first;
            shared.best[4 * warp + lane] = fmaxf(fmaxf(first, sums[1]), fmaxf(sums[2], sums[3]));
        }
        __syncthreads();
        const int i = int(threadIdx.x);
        if (i < RUN_PAGES - 1 && first_block + i < end)
            static_cast<uint16_t *>(
                p.scores)[(int64_t(kv_head) * p.batch.n_rows + row) * p.score_stride + first_block + i] =
                uint16_t(pack_bf16(fmaxf(shared.best[i], shared.first[i + 1]), 0));
        __syncthreads();
    });
}

template <int D>
void launch_score_decode(cuda_device &device, const score_blocks_params &p)
{
    const part_sums sums = {static_cast<float(*)[MAX_GQA_GROUP]>(p.workspace), most_parts(p.batch.max_len)};
    const auto grid = [&](int per_head) {
        return dim3(MIN(p.batch.n_rows * p.cache.n_kv_heads * per_head, device.n_sms * BLOCKS_PER_SM));
    };
    device.launch<coarse_kernel<D>>({grid(sums.most_parts), THREADS, sizeof(float[WARPS][MAX_GQA_GROUP])}, p,
                                    sums);
    device.launch<fine_kernel<D>>(
        {grid(CEIL_DIV(p.batch.max_len, PAGE_TOKENS * (RUN_PAGES - 1))), THREADS, sizeof(page_scores)}, p,
        sums);
}

} // namespace

size_t score_decode_workspace_bytes(const attention_limits &limits)
{
    return size_t(limits.max_decode_rows) * limits.n_kv_heads * most_parts(limits.max_len) *
           sizeof(float[MAX_GQA_GROUP]);
}

void score_decode(cuda_device &device, const score_blocks_params &p)
{
    if (p.cache.head_dim == 64)
        launch_score_decode<64>(device, p);
    else
        launch_score_decode<128>(device, p);
}
