/* Each sparse row's best candidate blocks, without a sort.
 * Grid:  a block per list of scores. It has 8 warps when lists are few or long, and otherwise one.
 * Steps: scores order as their bits do, so two histograms, of the exponent and of the mantissa, give the cut.
 *        A running count then places the blocks above the cut, and the first few on it, in ascending order.
 */
#include "kernels/cuda/common/ops.cuh"
#include "kernels/cuda/common/radix.cuh"

namespace
{

constexpr int MANTISSA_BITS = 7;
/* A round is 8 keys in each thread. The code of rounds that are skipped still costs misses in the instruction cache. */
constexpr int FEW_ROUNDS = 2, MOST_ROUNDS = 8;
constexpr int WIDE_WARPS = 8;

struct top_shared {
    histogram exponents, mantissas;
    int warp_counts[2][WIDE_WARPS]; /* Rounds use the two by turns, which saves a barrier. */
};

/* A list as keys: a candidate's score plus one, and 0 for any other block. */
template <int Threads, int HeldRounds>
struct key_list {
    static constexpr int ROUND_KEYS = 8 * Threads, HELD_KEYS = HeldRounds * ROUND_KEYS;
    const uint16_t *scores;
    int first, end;
    uint4 held[HeldRounds];

    __device__ __forceinline__ void load(int start)
    {
#pragma unroll
        for (int round = 0; round < HeldRounds; round++) {
            const int block = start + round * ROUND_KEYS + int(threadIdx.x) * 8;
            held[round] = block < end ? *reinterpret_cast<const uint4 *>(scores + block) : uint4{};
        }
#pragma unroll
        for (int round = 0; round < HeldRounds; round++) {
            if (start + round * ROUND_KEYS >= end)
                break;
            const int block = start + round * ROUND_KEYS + int(threadIdx.x) * 8;
            const uint32_t valid = lowest_bits(end - block) & ~lowest_bits(first - block);
            uint4 &v = held[round];
            v = make_uint4(to_keys(v.x, valid), to_keys(v.y, valid >> 2), to_keys(v.z, valid >> 4),
                           to_keys(v.w, valid >> 6));
        }
    }

    /* Calls visit(keys, block of keys[0]) in all threads for each round. A list that fits is loaded once. */
    template <typename Visit>
    __device__ __forceinline__ void for_each_round(bool first_pass, Visit visit)
    {
        for (int start = 0; start < end; start += HELD_KEYS) {
            if (first_pass || end > HELD_KEYS)
                load(start);
#pragma unroll
            for (int round = 0; round < HeldRounds; round++) {
                if (start + round * ROUND_KEYS >= end)
                    break;
                const uint32_t pairs[] = {held[round].x, held[round].y, held[round].z, held[round].w};
                int keys[8];
#pragma unroll
                for (int i = 0; i < 8; i++)
                    keys[i] = int(pairs[i / 2] >> i % 2 * 16 & 0xffff);
                visit(keys, start + round * ROUND_KEYS + int(threadIdx.x) * 8);
            }
        }
    }

    static __device__ __forceinline__ uint32_t lowest_bits(int n)
    {
        return (1U << min(max(n, 0), 8)) - 1;
    }

    /* The two lowest bits of `valid` say which of the two scores are candidates'. */
    static __device__ __forceinline__ uint32_t to_keys(uint32_t pair, uint32_t valid)
    {
        const uint32_t ones = (valid & 3) * 0x8001 & 0x10001;
        return (pair & ones * 0x7fff) + ones;
    }
};

/* Sums over the threads before this one, and over all. */
template <int Warps>
__device__ __forceinline__ int2 block_running_sum(int x, int (&warp_counts)[WIDE_WARPS])
{
    const int within = lanes_running_sum(x), lane = lane_index(), warp = int(threadIdx.x / 32);
    if constexpr (Warps == 1)
        return make_int2(within - x, __shfl_sync(ALL_LANES, within, 31));
    if (lane == 31)
        warp_counts[warp] = within;
    __syncthreads();
    const int count = lane < Warps ? warp_counts[lane] : 0;
    return make_int2(within - x + __reduce_add_sync(ALL_LANES, lane < warp ? count : 0),
                     __reduce_add_sync(ALL_LANES, count));
}

template <int Warps, int HeldRounds>
__global__ void __launch_bounds__(32 * Warps) top_blocks_kernel(const __grid_constant__ top_blocks_params p)
{
    grid_release();
    top_shared &shared = shared_memory<top_shared>();
    const int position = p.batch.positions[blockIdx.x];
    const int64_t list_index = int64_t(blockIdx.y) * p.batch.n_rows + blockIdx.x;
    key_list<32 * Warps, HeldRounds> list = {static_cast<const uint16_t *>(p.scores) +
                                                 list_index * p.score_stride,
                                             p.sparsity.init_blocks,
                                             position / PAGE_TOKENS - p.sparsity.local_blocks,
                                             {}};
    for (int bin = int(threadIdx.x); bin < RADIX_BINS; bin += 32 * Warps)
        shared.exponents.bins[bin] = shared.mantissas.bins[bin] = 0;
    __syncthreads();
    grid_wait();
    if (position < p.sparsity.first_sparse)
        return;

    list.for_each_round(true, [&](const int(&keys)[8], int) {
#pragma unroll
        for (const int key : keys)
            atomicAdd(&shared.exponents.bins[key >> MANTISSA_BITS], 1);
    });
    __syncthreads();
    const int below = (find_digit(shared.exponents, p.sparsity.n_chosen).bin << MANTISSA_BITS) - 1;

    /* Keys of other exponents fall in a bin at either end, which is cheaper than a branch around each. */
    list.for_each_round(false, [&](const int(&keys)[8], int) {
#pragma unroll
        for (const int key : keys)
            atomicAdd(&shared.mantissas.bins[min(max(key - below, 0), (1 << MANTISSA_BITS) + 1)], 1);
    });
    __syncthreads();
    const digit mantissa = find_digit(shared.mantissas, p.sparsity.n_chosen);
    const int cut = below + mantissa.bin, n_ties = mantissa.place;

    int32_t *chosen = p.chosen + list_index * p.sparsity.n_chosen;
    int n_above = 0, n_on = 0, turn = 0; /* In earlier rounds. */
    list.for_each_round(false, [&](const int(&keys)[8], int block) {
        uint32_t above = 0, on = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            above |= uint32_t(keys[i] > cut) << i;
            on |= uint32_t(keys[i] == cut) << i;
        }
        turn ^= 1;
        const int2 sums =
            block_running_sum<Warps>(__popc(above) | __popc(on) << 16, shared.warp_counts[turn]);
        int tie = n_on + (sums.x >> 16), place = n_above + (sums.x & 0xffff) + min(tie, n_ties);
        for (uint32_t rest = above | on; rest; rest &= rest - 1) {
            const int i = __ffs(rest) - 1;
            if (above >> i & 1 || tie++ < n_ties)
                chosen[place++] = block + i;
        }
        n_above += sums.y & 0xffff;
        n_on += sums.y >> 16;
    });
}

} // namespace

void cuda_top_blocks(device *base, const top_blocks_params *params)
{
    const top_blocks_params &p = *params;
    assert(p.batch.n_rows > 0 && p.score_stride % 64 == 0);
    assert(p.sparsity.n_chosen >= 1 && p.sparsity.n_chosen <= MAX_CHOSEN_BLOCKS);
    cuda_device &gpu = cuda_device::of(base);
    const dim3 grid(p.batch.n_rows, p.n_kv_heads);
    const bool few = p.batch.n_rows * p.n_kv_heads <= 4 * gpu.n_sms;
    const launch_shape wide = {grid, 32 * WIDE_WARPS, sizeof(top_shared)};
    if (p.batch.max_len / PAGE_TOKENS > key_list<32 * WIDE_WARPS, FEW_ROUNDS>::HELD_KEYS)
        gpu.launch<top_blocks_kernel<WIDE_WARPS, MOST_ROUNDS>>(wide, p);
    else if (few)
        gpu.launch<top_blocks_kernel<WIDE_WARPS, FEW_ROUNDS>>(wide, p);
    else
        gpu.launch<top_blocks_kernel<1, MOST_ROUNDS>>({grid, 32, sizeof(top_shared)}, p);
}
