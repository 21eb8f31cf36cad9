/* The GEMM of decode rows, whose time is that of reading the weights.
 * Tile:  128 weight rows (256 for SwiGLU: gate and up) by 8 to 128 tokens. The operands are swapped, so that
 *        weights fill wgmma's fixed 64-row side and tokens the side that shrinks.
 * Grid:  (cut of k, token tile, weight tile). A tile's cuts are one cluster, which adds its sums in rank
 * order through shared memory. The cuts depend on the weights' shape alone. Warps: warp 8 loads, and starts
 * on the weights while the kernel before still runs; two warpgroups multiply. Up to 64 tokens two blocks fit
 * an SM, so that this kernel and the next overlap. Check: tests/kernels, against fp64 and against the
 * data-parallel kernel. */
#include "kernels/cuda/gemm/gemm.cuh"
#include "kernels/cuda/tune.cuh"

namespace
{

constexpr int MATH_THREADS = 256, THREADS = MATH_THREADS + 32;
constexpr int MAX_CUTS = 4, MAX_STAGES = 6;

template <int Blocks, int Tokens>
struct alignas(1024) split_k_shared {
    struct stage {
        uint8_t weights[Blocks][WEIGHT_PANEL_BYTES];
        uint8_t in[Tokens * PANEL_ROW_BYTES];
    };
    static constexpr int BLOCKS_PER_SM = Blocks * Tokens <= 64 && 3 * sizeof(stage) <= 108 * 1024 ? 2 : 1;
    static constexpr int STAGES =
        MIN(MAX_STAGES, BLOCKS_PER_SM == 2 ? 108 * 1024 / sizeof(stage) : 208 * 1024 / sizeof(stage));
    union {
        stage stages[STAGES];
        /* For each pair of tokens that this block finishes, from each cut: the math threads' fragments.
         * The padding spreads a warp's stores over the banks. */
        float4 sums[Tokens / 8 + MAX_CUTS - 1][4][Blocks][64 + 2];
    };
    float in_scales[STAGES][Tokens];
    ring_barriers<STAGES> ring;
    mbarrier summed;
};

/* One block's share of the work. */
struct cut {
    int first_block, first_token;
    int first_panel, n_panels;
};

struct tuning {
    int prefetch, release;
    unsigned long long *to;
};

template <bool Fp8, int Blocks, int Tokens>
__device__ void load_cut(split_k_shared<Blocks, Tokens> &shared, const gemm_params &p, const tensor_map &in,
                         const cut &cut, tuning tuning)
{
    constexpr int STAGES = split_k_shared<Blocks, Tokens>::STAGES;
    constexpr int SCALE_BYTES = Fp8 ? Tokens * sizeof(float) : 0;
    const l2_policy policy = gridDim.y == 1 ? l2_policy::stream : l2_policy::keep;

    const auto load_weights = [&](int i, int slot) {
        shared.ring.full[slot].arrive_expecting(sizeof shared.stages[0] + SCALE_BYTES);
#pragma unroll
        for (int b = 0; b < Blocks; b++)
            bulk_load(shared.stages[slot].weights[b],
                      weight_panel<Fp8>(p.w, cut.first_block + b, cut.first_panel + i), WEIGHT_PANEL_BYTES,
                      shared.ring.full[slot], policy);
    };
    const auto load_input = [&](int i, int slot) {
        const int panel = cut.first_panel + i;
        box_load(shared.stages[slot].in, in, panel * PANEL_ROW_BYTES, cut.first_token,
                 shared.ring.full[slot]);
        if constexpr (Fp8)
            bulk_load(shared.in_scales[slot], &scale_at(p.in, cut.first_token, panel * SCALE_GROUP),
                      SCALE_BYTES, shared.ring.full[slot]);
    };

    const int n_early = min(STAGES, cut.n_panels);
    for (int i = 0; i < n_early; i++)
        load_weights(i, i);
    prefetch_tensor_map(in);
    for (int i = n_early; i < min(n_early + tuning.prefetch / Blocks, cut.n_panels); i++)
        for (int b = 0; b < Blocks; b++)
            prefetch_l2(weight_panel<Fp8>(p.w, cut.first_block + b, cut.first_panel + i), WEIGHT_PANEL_BYTES);
    trace(tuning.to, 1);
    grid_wait();
    trace(tuning.to, 2);
    if (tuning.release == 1)
        grid_release();
    for (int i = 0; i < n_early; i++)
        load_input(i, i);

    ring_cursor at = {0, 1};
    for (int i = n_early; i < cut.n_panels; i++, at.advance(STAGES)) {
        shared.ring.wait_empty(at);
        load_weights(i, at.slot);
        load_input(i, at.slot);
    }
    if (tuning.release == 2)
        grid_release();
}

template <bool Fp8, int Blocks, int Tokens>
__device__ __forceinline__ void multiply_cut(float (&total)[Blocks][Tokens / 2], split_k_shared<Blocks, Tokens> &shared, const gemm_params &p, const cut &cut,
                             int warp, unsigned long long *to)
{
    constexpr int STAGES = split_k_shared<Blocks, Tokens>::STAGES;
    const int lane = lane_index();
    float partial[Tokens / 2] = {};
    float weight_scales[Blocks] = {}; /* Of 32 panels, one in each lane. */

    ring_cursor at;
    for (int i = 0; i < cut.n_panels; i++, at.advance(STAGES)) {
        if (Fp8 && i % 32 == 0 && i + lane < cut.n_panels) {
#pragma unroll
            for (int b = 0; b < Blocks; b++)
                weight_scales[b] = __ldg(p.w.scales + (cut.first_block + b) * gemm_panels<true>(p.w.k) +
                                         cut.first_panel + i + lane);
        }
        shared.ring.wait_full(at);
        if (i == 0 && threadIdx.x == 0) trace(to, 3);
        const wgmma_tile in(shared.stages[at.slot].in);
#pragma unroll
        for (int b = 0; b < Blocks; b++) {
            const wgmma_tile weights(shared.stages[at.slot].weights[b] + warp / 4 * 64 * PANEL_ROW_BYTES);
            if constexpr (Fp8) {
                multiply_panel<true>(partial, weights, in, false);
                const float weight_scale = __shfl_sync(ALL_LANES, weight_scales[b], i % 32);
                wgmma_wait<0>();
                pin_registers(partial);
#pragma unroll
                for (int j = 0; j < Tokens / 8; j++) {
                    const auto scales =
                        *reinterpret_cast<const float2 *>(&shared.in_scales[at.slot][8 * j + lane % 4 * 2]);
#pragma unroll
                    for (int e = 0; e < 4; e++)
                        total[b][4 * j + e] =
                            fmaf(partial[4 * j + e], weight_scale * (e % 2 ? scales.y : scales.x),
                                 total[b][4 * j + e]);
                }
            } else {
                multiply_panel<false>(total[b], weights, in, true);
                wgmma_wait<0>();
                pin_registers(total[b]);
            }
        }
        shared.ring.release(at.slot);
    }
}

/* The cluster's blocks take the tokens in turn, eight at a time. */
template <int Blocks, int Tokens>
__device__ __forceinline__ void send_sums(split_k_shared<Blocks, Tokens> &shared,
                                          const float (&total)[Blocks][Tokens / 2], int n_tokens, int warp)
{
    const int lane = lane_index(), n_cuts = int(gridDim.x);
    int owner = 0, place = int(blockIdx.x);
#pragma unroll
    for (int j = 0; j < Tokens / 8; j++) {
#pragma unroll
        for (int b = 0; b < Blocks; b++) {
            const float4 sums = make_float4(total[b][4 * j], total[b][4 * j + 1], total[b][4 * j + 2], total[b][4 * j + 3]);
            float4 &to = shared.sums[place][lane % 4][b][warp * 8 + lane / 4];
            if (n_cuts == 1)
                to = sums;
            else if (8 * j + lane % 4 * 2 < n_tokens)
                cluster_send(to, sums, shared.summed, owner);
        }
        if (++owner == n_cuts) {
            owner = 0;
            place += n_cuts;
        }
    }
}

/* Of a warp's 128 outputs for one token, the i-th of a lane's four. */
__device__ __forceinline__ int output_of_lane(int i)
{
    return i / 2 * 64 + lane_index() / 8 * 16 + i % 2 * 8 + lane_index() % 8;
}

__device__ __forceinline__ void store_token(const activations &out, int row, int first_column, const float (&y)[4])
{
    if (out.type == DTYPE_FP8) {
        const fp8_group group(lanes_max<32>(fmaxf(fmaxf(fabsf(y[0]), fabsf(y[1])), fmaxf(fabsf(y[2]), fabsf(y[3])))));
        if (lane_index() == 0)
            scale_at(out, row, first_column) = group.scale;
#pragma unroll
        for (int i = 0; i < 4; i++)
            *element_at<uint8_t>(out, row, first_column + output_of_lane(i)) = uint8_t(group.pack(y[i], 0));
        return;
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if (out.type == DTYPE_F32)
            *element_at<float>(out, row, first_column + output_of_lane(i)) = y[i];
        else
            *element_at<uint16_t>(out, row, first_column + output_of_lane(i)) =
                uint16_t(out.type == DTYPE_F16 ? pack_f16(y[i], 0) : pack_bf16(y[i], 0));
    }
}

/* A warp adds up the cuts of two tokens in rank order, and stores them. */
template <int Blocks>
__device__ __forceinline__ void finish_pair(const float4 (*sums)[4][Blocks][64 + 2], int pair, const gemm_params &p,
                                            int first_block, int first_row)
{
    float y[Blocks][2][4] = {};
#pragma unroll
    for (int b = 0; b < Blocks; b++) {
#pragma unroll
        for (int i = 0; i < 2 * MAX_CUTS; i++) {
            if (i / 2 < int(gridDim.x)) {
                const float4 x = sums[i / 2][pair][b][i % 2 * 32 + lane_index()];
                y[b][0][i % 2 * 2] += x.x, y[b][1][i % 2 * 2] += x.y;
                y[b][0][i % 2 * 2 + 1] += x.z, y[b][1][i % 2 * 2 + 1] += x.w;
            }
        }
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int output = (first_block + b) * SCALE_GROUP + output_of_lane(i % 4);
            float &value = y[b][i / 4][i % 4];
            if (p.w.row_scales)
                value = __fmul_rn(value, __ldg(p.w.row_scales + output));
            if (p.bias)
                value += __ldg(p.bias + output);
            if (b == 1)
                y[0][i / 4][i % 4] = swiglu(y[0][i / 4][i % 4], value);
        }
    }
#pragma unroll
    for (int token = 0; token < 2; token++) {
        if (first_row + token < p.n_rows)
            store_token(p.out, first_row + token, first_block / Blocks * SCALE_GROUP, y[0][token]);
    }
}

template <bool Fp8, int Blocks, int Tokens>
__global__ void __launch_bounds__(THREADS, (split_k_shared<Blocks, Tokens>::BLOCKS_PER_SM))
    split_k_kernel(const __grid_constant__ gemm_params p, const __grid_constant__ tensor_map in, tuning tuning)
{
    auto &shared = shared_memory<split_k_shared<Blocks, Tokens>>();
    const int warp = warp_index(), rank = int(blockIdx.x), n_cuts = int(gridDim.x);
    const int n_panels = gemm_panels<Fp8>(p.w.k), first_panel = n_panels * rank / n_cuts;
    const cut cut = {int(blockIdx.z) * Blocks, int(blockIdx.y) * Tokens, first_panel,
                     n_panels * (rank + 1) / n_cuts - first_panel};
    const int n_tokens = min(Tokens, p.n_rows - cut.first_token);
    if (tuning.release == 0)
        grid_release();
    if (threadIdx.x == MATH_THREADS) {
        trace(tuning.to, 0);
        trace(tuning.to, 7);
        shared.summed.init(1);
        shared.ring.init(MATH_THREADS / 32);
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        int n_pairs = 0;
        for (int first = 8 * rank; first < n_tokens; first += 8 * n_cuts)
            n_pairs += min(4, CEIL_DIV(n_tokens - first, 2));
        shared.summed.arrive_expecting(n_pairs * n_cuts * Blocks * 64 * int(sizeof(float4)));
    }

    float total[Blocks][Tokens / 2] = {};
    if (warp < MATH_THREADS / 32)
        multiply_cut<Fp8>(total, shared, p, cut, warp, tuning.to);
    else if (lane_index() == 0)
        load_cut<Fp8>(shared, p, in, cut, tuning);
    __syncwarp();
    if (threadIdx.x == 0) trace(tuning.to, 4);
    if (tuning.release == 3)
        grid_release();

    /* The sums take the ring's place, so every block must be done with that. */
    n_cuts == 1 ? __syncthreads() : cluster_sync_relaxed();
    if (warp == MATH_THREADS / 32)
        return;
    send_sums(shared, total, n_tokens, warp);
    n_cuts == 1 ? barrier_sync(1, MATH_THREADS) : shared.summed.wait(0);
    if (threadIdx.x == 0) trace(tuning.to, 5);

    for (int turn = warp / 4;; turn += 2) {
        const int token = 8 * (turn * n_cuts + rank) + warp % 4 * 2;
        if (token >= n_tokens)
            break;
        finish_pair(shared.sums + turn * n_cuts, warp % 4, p, cut.first_block, cut.first_token + token);
    }
    if (threadIdx.x == 0) trace(tuning.to, 6);
}

/* Enough cuts to give each SM of a full Hopper chip one block, so long as each cut has a few panels. */
int count_cuts(int n_tiles, int n_panels)
{
    constexpr int FULL_CHIP_SMS = 132, MIN_PANELS = 4;
    return MAX(1, MIN(MAX_CUTS, MIN(tune("SK_SMS", FULL_CHIP_SMS) / n_tiles, n_panels / MIN_PANELS)));
}

template <bool Fp8, int Blocks, int Tokens = 8>
void launch_split_k(cuda_device &device, const gemm_params &p)
{
    if constexpr (Blocks * Tokens < 128) {
        if (p.n_rows > Tokens)
            return launch_split_k<Fp8, Blocks, 2 * Tokens>(device, p);
    }
    const int n_tiles = CEIL_DIV(p.w.n, Blocks * SCALE_GROUP);
    const int n_cuts = count_cuts(n_tiles, gemm_panels<Fp8>(p.w.k));
    if (n_cuts == 1 && p.n_rows > 64)
        return gemm_data_parallel(device, p); /* The same additions in the same order, on a larger tile. */
    const launch_shape shape = {dim3(n_cuts, CEIL_DIV(p.n_rows, Tokens), n_tiles), THREADS,
                                sizeof(split_k_shared<Blocks, Tokens>), n_cuts};
    device.launch<split_k_kernel<Fp8, Blocks, Tokens>>(shape, p, input_map(device, p, Tokens),
                                                       tuning{tune("SK_PREFETCH", 0), tune("SK_RELEASE", 0), trace_slot()});
}

} // namespace

void gemm_split_k(cuda_device &device, const gemm_params &p)
{
    const bool fp8 = p.w.type == DTYPE_FP8;
    if (p.epilogue == GEMM_SWIGLU)
        fp8 ? launch_split_k<true, 2>(device, p) : launch_split_k<false, 2>(device, p);
    else
        fp8 ? launch_split_k<true, 1>(device, p) : launch_split_k<false, 1>(device, p);
}
