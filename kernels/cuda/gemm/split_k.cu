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
        float sums[Tokens][Blocks * SCALE_GROUP + 4]; /* The padding spreads a fragment over the banks. */
    };
    float in_scales[STAGES][Tokens];
    ring_barriers<STAGES> ring;
};

/* One block's share of the work. */
struct cut {
    int first_block, first_token;
    int first_panel, n_panels;
};

struct tuning {
    int prefetch, release;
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
    grid_wait();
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

/* Leaves the cut's sums in shared.sums. */
template <bool Fp8, int Blocks, int Tokens>
__device__ void multiply_cut(split_k_shared<Blocks, Tokens> &shared, const gemm_params &p, const cut &cut,
                             int warp)
{
    constexpr int STAGES = split_k_shared<Blocks, Tokens>::STAGES;
    const int lane = lane_index();
    float total[Blocks][Tokens / 2] = {}, partial[Tokens / 2] = {};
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

    barrier_sync(1, MATH_THREADS); /* The sums take the ring's place. */
#pragma unroll
    for (int b = 0; b < Blocks; b++) {
#pragma unroll
        for (int i = 0; i < Tokens / 2; i++)
            shared.sums[i / 4 * 8 + lane % 4 * 2 + i % 2]
                       [b * SCALE_GROUP + warp * 16 + lane / 4 + i / 2 % 2 * 8] = total[b][i];
    }
}

__device__ __forceinline__ void load_floats(float (&x)[8], const float *source)
{
    const float4 a = reinterpret_cast<const float4 *>(source)[0],
                 b = reinterpret_cast<const float4 *>(source)[1];
    x[0] = a.x, x[1] = a.y, x[2] = a.z, x[3] = a.w, x[4] = b.x, x[5] = b.y, x[6] = b.z, x[7] = b.w;
}

/* Eight outputs: the cuts' sums in order, times their row scales, plus their bias. */
__device__ __forceinline__ void add_cuts(float (&y)[8], const float *sums, const gemm_params &p, int output)
{
    const int n_cuts = int(gridDim.x);
    float x[MAX_CUTS][8] = {};
#pragma unroll
    for (int rank = 0; rank < MAX_CUTS; rank++) {
        if (rank < n_cuts)
            load_floats(x[rank], n_cuts == 1 ? sums : cluster_twin(sums, rank));
    }
#pragma unroll
    for (int e = 0; e < 8; e++) {
        y[e] = x[0][e];
#pragma unroll
        for (int rank = 1; rank < MAX_CUTS; rank++)
            y[e] += x[rank][e];
        if (p.w.row_scales)
            y[e] = __fmul_rn(y[e], __ldg(p.w.row_scales + output + e));
        if (p.bias)
            y[e] += __ldg(p.bias + output + e);
    }
}

/* The cluster's blocks take the tokens in turn, 16 lanes to a token. */
template <int Blocks, int Tokens>
__device__ void finish_tile(split_k_shared<Blocks, Tokens> &shared, const gemm_params &p, const cut &cut,
                            int warp)
{
    const int lane = lane_index(), n_cuts = int(gridDim.x);
    const int n_tokens = min(Tokens, p.n_rows - cut.first_token);
    const int offset = lane % 16 * 8, column = cut.first_block / Blocks * SCALE_GROUP + offset;
    for (int first = int(blockIdx.x) + 2 * warp * n_cuts; first < n_tokens; first += THREADS / 16 * n_cuts) {
        const int token = first + lane / 16 * n_cuts, row = cut.first_token + token;
        const bool valid = token < n_tokens;
        float y[Blocks][8];
#pragma unroll
        for (int b = 0; b < Blocks; b++)
            add_cuts(y[b], &shared.sums[valid ? token : first][b * SCALE_GROUP + offset], p,
                     (cut.first_block + b) * SCALE_GROUP + offset);
        float(&x)[8] = y[0];
        if constexpr (Blocks == 2) {
#pragma unroll
            for (int e = 0; e < 8; e++)
                x[e] = swiglu(y[0][e], y[1][e]);
        }
        if (p.out.type == DTYPE_BF16 || p.out.type == DTYPE_FP8) {
            store_activations(p.out, row, column, x, valid);
        } else if (valid && p.out.type == DTYPE_F16) {
            *reinterpret_cast<uint4 *>(element_at<uint16_t>(p.out, row, column)) = make_uint4(
                pack_f16(x[0], x[1]), pack_f16(x[2], x[3]), pack_f16(x[4], x[5]), pack_f16(x[6], x[7]));
        } else if (valid) {
            auto *out = reinterpret_cast<float4 *>(element_at<float>(p.out, row, column));
            out[0] = make_float4(x[0], x[1], x[2], x[3]);
            out[1] = make_float4(x[4], x[5], x[6], x[7]);
        }
    }
}

template <bool Fp8, int Blocks, int Tokens>
__global__ void __launch_bounds__(THREADS, (split_k_shared<Blocks, Tokens>::BLOCKS_PER_SM))
    split_k_kernel(const __grid_constant__ gemm_params p, const __grid_constant__ tensor_map in,
                   tuning tuning)
{
    auto &shared = shared_memory<split_k_shared<Blocks, Tokens>>();
    const int warp = warp_index(), rank = int(blockIdx.x), n_cuts = int(gridDim.x);
    const int n_panels = gemm_panels<Fp8>(p.w.k), first_panel = n_panels * rank / n_cuts;
    const cut cut = {int(blockIdx.z) * Blocks, int(blockIdx.y) * Tokens, first_panel,
                     n_panels * (rank + 1) / n_cuts - first_panel};
    if (tuning.release == 0)
        grid_release();
    if (threadIdx.x == MATH_THREADS)
        shared.ring.init(MATH_THREADS / 32);
    __syncthreads();

    if (warp < MATH_THREADS / 32)
        multiply_cut<Fp8>(shared, p, cut, warp);
    else if (lane_index() == 0)
        load_cut<Fp8>(shared, p, in, cut, tuning);
    __syncwarp();
    if (tuning.release == 3)
        grid_release();

    if (n_cuts == 1)
        __syncthreads();
    else
        cluster_sync();
    finish_tile(shared, p, cut, warp);
    if (n_cuts > 1)
        cluster_sync_relaxed();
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
                                                       tuning{tune("SK_PREFETCH", 0), tune("SK_RELEASE", 1)});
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
