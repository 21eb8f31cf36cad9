/* The GEMM of decode rows, whose time is that of reading the weights.
 * Work:  a warpgroup multiplies 64 weight rows (if gated, 64 of gate and 64 of up) by 8 to 128 tokens over
 *        one cut of k. Operands are swapped: weights fill wgmma's fixed side, tokens the one that shrinks.
 * Sum:   the cuts of the same rows are in one cluster. They send each other their sums through shared memory
 *        and add them as (0 + 1) + (2 + 3). The cuts depend on the weights' shape alone.
 * Block: two warpgroups and a loading warp, which fills the ring with weights before the kernel ahead has ended.
 *        Prefetching more into L2 makes a step slower on an H200.
 * Check: tests/kernels, against fp64 and against the data-parallel kernel. */
#include "kernels/cuda/sm90/gemm/gemm.cuh"

namespace
{

constexpr int MATH_THREADS = 256, THREADS = MATH_THREADS + 32;
constexpr int MAX_CUTS = 4;
constexpr int HALF_PANEL_BYTES = WEIGHT_PANEL_BYTES / 2;

/* With one block to an SM, only clusters of up to two reach every SM. So four cuts take narrow or long blocks. */
enum block_kind {
    WIDE_BLOCK,   /* One cut of 128 rows, which share the tokens' panel. */
    NARROW_BLOCK, /* Two cuts of 64 rows, side by side. */
    LONG_BLOCK,   /* Two cuts of 128 rows, one after the other. Shared memory's speed bounds it. */
};

template <bool IsFp8, int NBlocks, int NTokens, block_kind Kind, glu_kind Glu>
struct shape {
    static constexpr bool FP8 = IsFp8, NARROW = Kind == NARROW_BLOCK, LONG = Kind == LONG_BLOCK;
    static constexpr glu_kind GLU = Glu;
    static constexpr int BLOCKS = NBlocks, TOKENS = NTokens, CUTS_HERE = NARROW ? 2 : 1;

    struct stage {
        uint8_t weights[BLOCKS][2][HALF_PANEL_BYTES];
        uint8_t in[CUTS_HERE][TOKENS * PANEL_ROW_BYTES];
    };
    static constexpr int BLOCKS_PER_SM =
        !LONG && BLOCKS * TOKENS <= 64 && 3 * sizeof(stage) <= 108 * 1024 ? 2 : 1;
    static constexpr int MAX_STAGES = MIN(12, (LONG ? 224 - TOKENS / 2 : 208) * 1024 / sizeof(stage));

    /* The ring's stages follow it, and at the end the sums take their place. */
    struct alignas(1024) shared {
        float in_scales[MAX_STAGES][CUTS_HERE][TOKENS];
        union {
            float4 earlier[LONG ? TOKENS / 8 * MATH_THREADS : 1]; /* The sums of a long block's first cut. */
            float2 largest[2][4][MATH_THREADS / 32]; /* Each warp's maxima for two tokens, for FP8. */
        };
        ring_barriers<MAX_STAGES> ring;
        mbarrier summed;

        __device__ stage &stage_at(int slot)
        {
            return reinterpret_cast<stage *>(this + 1)[slot];
        }

        /* [turn * n_cuts + cut] */
        using warpgroup_sums = float4[TOKENS / 8 + MAX_CUTS - 1][BLOCKS][128];
        __device__ warpgroup_sums &sums(int warpgroup)
        {
            return reinterpret_cast<warpgroup_sums *>(this + 1)[warpgroup];
        }
    };

    static constexpr int shared_bytes(int n_stages)
    {
        return int(sizeof(shared) +
                   MAX(n_stages * sizeof(stage), 2 * sizeof(typename shared::warpgroup_sums)));
    }
    static_assert(shared_bytes(MAX_STAGES) <= MAX_SHARED_BYTES);
};

struct plan {
    int n_cuts, cut_panels; /* Only the last cut may be shorter. A long block's two count as one. */
    int n_stages;
    /* For a mixer's input projection, whose successor has a long set-up and reads little during it. */
    bool releases_early;
};

/* What one of a block's two warpgroups does. */
struct share {
    int cut, block, half; /* The half of a block row of the weights. */
    int first_token, first_panel, n_panels;
};

template <typename S>
__device__ __forceinline__ share share_of(const gemm_params &p, const plan &plan, int warpgroup)
{
    const int tile = int(blockIdx.z), cut = S::NARROW ? 2 * int(blockIdx.x) + warpgroup : int(blockIdx.x);
    const int first_panel = cut * plan.cut_panels;
    return {cut,
            S::NARROW ? tile / 2 : tile * S::BLOCKS,
            S::NARROW ? tile % 2 : warpgroup,
            int(blockIdx.y) * S::TOKENS,
            first_panel,
            min(plan.cut_panels, gemm_panels<S::FP8>(p.w.k) - first_panel)};
}

/* A narrow block's cuts are equally long. */
template <typename S>
__device__ void load_cuts(typename S::shared &shared, const gemm_params &p, const tensor_map &in,
                          const plan &plan)
{
    constexpr int SCALE_BYTES = S::FP8 ? S::TOKENS * sizeof(float) : 0;
    constexpr int PIECES = S::BLOCKS * S::CUTS_HERE, PIECE_BYTES = WEIGHT_PANEL_BYTES / S::CUTS_HERE;
    const share first = share_of<S>(p, plan, 0);
    const l2_policy policy = gridDim.y == 1 ? l2_policy::stream : l2_policy::keep;
    const uint8_t *pieces[PIECES];
#pragma unroll
    for (int j = 0; j < PIECES; j++)
        pieces[j] = S::NARROW
                        ? weight_panel<S::FP8>(p.w, first.block, first.first_panel + j * plan.cut_panels) +
                              first.half * HALF_PANEL_BYTES
                        : weight_panel<S::FP8>(p.w, first.block + j, first.first_panel);

    const auto load_weights = [&](int i, int slot) {
        shared.ring.full[slot].arrive_expecting(sizeof(typename S::stage) + S::CUTS_HERE * SCALE_BYTES);
#pragma unroll
        for (int j = 0; j < PIECES; j++)
            bulk_load(shared.stage_at(slot).weights[S::NARROW ? 0 : j][S::NARROW ? j : 0],
                      pieces[j] + i * WEIGHT_PANEL_BYTES, PIECE_BYTES, shared.ring.full[slot], policy);
    };
    const auto load_input = [&](int i, int slot) {
#pragma unroll
        for (int j = 0; j < S::CUTS_HERE; j++) {
            const int panel = first.first_panel + j * plan.cut_panels + i;
            box_load(shared.stage_at(slot).in[j], in, panel * PANEL_ROW_BYTES, first.first_token,
                     shared.ring.full[slot]);
            if constexpr (S::FP8)
                bulk_load(shared.in_scales[slot][j], &scale_at(p.in, first.first_token, panel * FP8_BLOCK),
                          SCALE_BYTES, shared.ring.full[slot]);
        }
    };

    const int n_early = min(plan.n_stages, first.n_panels);
    for (int i = 0; i < n_early; i++)
        load_weights(i, i);
    prefetch_tensor_map(in);
    grid_wait();
    for (int i = 0; i < n_early; i++)
        load_input(i, i);
    if (plan.releases_early)
        grid_release();

    ring_cursor at = {0, 1};
    for (int i = n_early; i < first.n_panels; i++, at.advance(plan.n_stages)) {
        shared.ring.wait_drained(at);
        load_weights(i, at.slot);
        load_input(i, at.slot);
    }
    /* Any sooner, and the next GEMM's first weights would hold up the loads that this one is waiting for. */
    grid_release();
}

template <typename S>
struct cut_math {
    int n_stages;
    float total[S::BLOCKS][S::TOKENS / 2] = {};
    float weight_scales[S::BLOCKS] = {}; /* The scales of 32 panels, one in each lane. */
    ring_cursor at = {};

    /* Count panels from the i-th on. Small products are all latency, so several go together. */
    template <int Count>
    __device__ __forceinline__ void step(typename S::shared &shared, int i, int warpgroup)
    {
        const int lane = lane_index(), cut_here = S::NARROW ? warpgroup : 0;
        int slots[Count];
#pragma unroll
        for (int &slot : slots) {
            shared.ring.wait_full(at);
            slot = at.slot;
            at.advance(n_stages);
        }
        float partials[Count * S::BLOCKS][S::TOKENS / 2];
#pragma unroll
        for (int n = 0; n < Count * S::BLOCKS; n++) {
            const auto &stage = shared.stage_at(slots[n / S::BLOCKS]);
            multiply_panel<S::FP8>(S::FP8 ? partials[n] : total[n % S::BLOCKS],
                                   wgmma_tile(stage.weights[n % S::BLOCKS][warpgroup]),
                                   wgmma_tile(stage.in[cut_here]), !S::FP8);
        }
        wgmma_wait<0>();
#pragma unroll
        for (int n = 0; n < Count * S::BLOCKS; n++) {
            float(&sums)[S::TOKENS / 2] = total[n % S::BLOCKS];
            pin_registers(S::FP8 ? partials[n] : sums);
            if constexpr (S::FP8) {
                const float weight_scale =
                    __shfl_sync(ALL_LANES, weight_scales[n % S::BLOCKS], (i + n / S::BLOCKS) % 32);
                const auto *scales =
                    reinterpret_cast<const float2 *>(shared.in_scales[slots[n / S::BLOCKS]][cut_here]) +
                    lane % 4;
#pragma unroll
                for (int e = 0; e < S::TOKENS / 2; e++) {
                    const float2 pair = scales[e / 4 * 4];
                    sums[e] = fmaf(partials[n][e], weight_scale * (e % 2 ? pair.y : pair.x), sums[e]);
                }
            }
        }
#pragma unroll
        for (const int slot : slots)
            shared.ring.release(slot);
    }

    __device__ __forceinline__ void add_panels(typename S::shared &shared, const gemm_params &p,
                                               const share &mine, int warpgroup)
    {
        constexpr int TOGETHER = S::BLOCKS == 1 && S::TOKENS <= 16 ? 2 : 1;
        for (int first = 0; first < mine.n_panels; first += 32) {
            const int end = min(first + 32, mine.n_panels),
                      panel = mine.first_panel + min(first + lane_index(), end - 1);
#pragma unroll
            for (int b = 0; S::FP8 && b < S::BLOCKS; b++)
                weight_scales[b] = __ldg(p.w.scales + (mine.block + b) * gemm_panels<true>(p.w.k) + panel);
            int i = first;
#pragma unroll 1
            for (; i + TOGETHER <= end; i += TOGETHER)
                step<TOGETHER>(shared, i, warpgroup);
            if (TOGETHER == 2 && i < end)
                step<1>(shared, i, warpgroup);
        }
    }

    /* A long block's cuts, each from zero. The registers have no room for the first one's sums. */
    __device__ __forceinline__ void add_panels_by_cuts(typename S::shared &shared, const gemm_params &p,
                                                       const share &mine, int cut_panels, int warpgroup)
    {
#pragma unroll 1
        for (int first = 0; first < mine.n_panels; first += cut_panels) {
            share cut = mine;
            cut.first_panel += first;
            cut.n_panels = min(cut_panels, mine.n_panels - first);
            add_panels(shared, p, cut, warpgroup);
#pragma unroll
            for (int j = 0; j < S::TOKENS / 8; j++) {
                float4 &earlier = shared.earlier[j * MATH_THREADS + threadIdx.x];
                const float4 before = first > 0 ? earlier : float4{};
                float *sums = total[0] + 4 * j;
                sums[0] += before.x, sums[1] += before.y, sums[2] += before.z, sums[3] += before.w;
                if (first + cut_panels < mine.n_panels) {
                    earlier = make_float4(sums[0], sums[1], sums[2], sums[3]);
                    sums[0] = sums[1] = sums[2] = sums[3] = 0;
                }
            }
        }
    }
};

/* Cut c finishes the groups of eight tokens numbered c, c + n_cuts and so on. */
template <typename S>
__device__ __forceinline__ void send_sums(typename S::shared &shared,
                                          const float (&total)[S::BLOCKS][S::TOKENS / 2], const share &mine,
                                          int n_cuts, int n_tokens, int warpgroup)
{
    int owner = 0, place = mine.cut;
#pragma unroll
    for (int j = 0; j < S::TOKENS / 8; j++) {
        const int rank = owner / S::CUTS_HERE;
#pragma unroll
        for (int b = 0; b < S::BLOCKS; b++) {
            const float4 sums =
                make_float4(total[b][4 * j], total[b][4 * j + 1], total[b][4 * j + 2], total[b][4 * j + 3]);
            float4 &to = shared.sums(S::NARROW ? owner % 2 : warpgroup)[place][b][threadIdx.x % 128];
            if (rank == int(blockIdx.x))
                to = sums;
            else if (8 * j < n_tokens)
                cluster_send(to, sums, shared.summed, rank);
        }
        if (++owner == n_cuts) {
            owner = 0;
            place += n_cuts;
        }
    }
}

/* What send_sums() brings this block from the others. */
template <typename S>
__device__ __forceinline__ int incoming_bytes(int n_cuts, int n_tokens)
{
    int n_groups = 0;
    for (int j = 0; 8 * j < n_tokens; j++)
        n_groups += j % n_cuts / S::CUTS_HERE == int(blockIdx.x);
    return n_groups * (int(gridDim.x) - 1) * S::BLOCKS * MATH_THREADS * int(sizeof(float4));
}

/* A thread has outputs `output` and `output` + 8 of tokens `row` and `row` + 1, as in a fragment. */
template <typename T>
__device__ __forceinline__ void store_fragment(const gemm_params &p, int row, int output, const T (&y)[4])
{
    T *out = element_at<T>(p.out, row, output);
    if (row < p.n_rows)
        out[0] = y[0], out[8] = y[2];
    if (row + 1 < p.n_rows)
        out[p.out.stride] = y[1], out[p.out.stride + 8] = y[3];
}

/* All math threads together, since a scale covers their 128 outputs. */
__device__ __forceinline__ void store_fp8(const gemm_params &p, int row, int output, const float (&y)[4],
                                          float2 (&largest)[4][MATH_THREADS / 32])
{
    const int lane = lane_index();
    const float2 mine = make_float2(lanes_max<8, 4>(fmaxf(fabsf(y[0]), fabsf(y[2]))),
                                    lanes_max<8, 4>(fmaxf(fabsf(y[1]), fabsf(y[3]))));
    if (lane < 4)
        largest[lane][threadIdx.x / 32] = mine;
    barrier_sync(1, MATH_THREADS);
    float2 top = {};
#pragma unroll
    for (const float2 other : largest[lane % 4])
        top = make_float2(fmaxf(top.x, other.x), fmaxf(top.y, other.y));
    const fp8_group groups[] = {fp8_group(top.x), fp8_group(top.y)};
    uint8_t bytes[4];
#pragma unroll
    for (int e = 0; e < 4; e++) {
        bytes[e] = uint8_t(groups[e % 2].pack(y[e], 0));
        if (e < 2 && threadIdx.x < 4 && row + e < p.n_rows)
            scale_at(p.out, row + e, output) = groups[e].scale;
    }
    store_fragment(p, row, output, bytes);
}

/* A thread's part in the epilogue. Its terms are loaded before the products, to be off their path. */
template <typename S>
struct finisher {
    int output;
    float row_scales[S::BLOCKS][2], biases[2];

    __device__ finisher(const gemm_params &p, const share &mine)
    {
        const int offset = mine.half * 64 + int(threadIdx.x) / 32 % 4 * 16 + lane_index() / 4;
        output = mine.block / S::BLOCKS * WEIGHT_TILE + offset;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            biases[half] = p.bias ? __ldg(p.bias + output + 8 * half) : 0;
#pragma unroll
            for (int b = 0; b < S::BLOCKS; b++)
                row_scales[b][half] =
                    p.w.row_scales
                        ? __ldg(p.w.row_scales + (mine.block + b) * WEIGHT_TILE + offset + 8 * half)
                        : 1;
        }
    }

    __device__ __forceinline__ void add_cuts(float (&y)[4], const float4 (*sums)[S::BLOCKS][128],
                                             int n_cuts) const
    {
#pragma unroll
        for (int b = 0; b < S::BLOCKS; b++) {
            float pairs[2][4] = {};
#pragma unroll
            for (int cut = 0; cut < MAX_CUTS; cut++) {
                const float4 v = cut < n_cuts ? sums[cut][b][threadIdx.x % 128] : float4{};
                float(&x)[4] = pairs[cut / 2];
                x[0] += v.x, x[1] += v.y, x[2] += v.z, x[3] += v.w;
            }
#pragma unroll
            for (int e = 0; e < 4; e++) {
                const float value =
                    __fmul_rn(pairs[0][e] + pairs[1][e], row_scales[b][e / 2]) + biases[e / 2];
                y[e] = b == 0 ? value : apply_glu<S::GLU>(y[e], value, 0);
            }
        }
    }

    __device__ __forceinline__ void run(typename S::shared &shared, const gemm_params &p, const share &mine,
                                        int n_cuts, int n_tokens, int warpgroup) const
    {
        for (int place = 0, turn = 0; 8 * (place + mine.cut) < n_tokens; place += n_cuts, turn ^= 1) {
            const int row = mine.first_token + 8 * (place + mine.cut) + lane_index() % 4 * 2;
            float y[4];
            add_cuts(y, shared.sums(warpgroup) + place, n_cuts);
            if constexpr (S::FP8 && S::BLOCKS == 2) {
                store_fp8(p, row, output, y, shared.largest[turn]);
            } else if (p.out.type == DTYPE_F32) {
                store_fragment(p, row, output, y);
            } else {
                uint16_t rounded[4];
#pragma unroll
                for (int e = 0; e < 4; e++)
                    rounded[e] = uint16_t(p.out.type == DTYPE_F16 ? pack_f16(y[e], 0) : pack_bf16(y[e], 0));
                store_fragment(p, row, output, rounded);
            }
        }
    }
};

template <typename S>
__global__ void __launch_bounds__(THREADS, S::BLOCKS_PER_SM)
    split_k_kernel(const __grid_constant__ gemm_params p, const __grid_constant__ tensor_map in,
                   const plan plan)
{
    auto &shared = shared_memory<typename S::shared>();
    const int warpgroup = warp_index() / 4, n_tokens = min(S::TOKENS, p.n_rows - int(blockIdx.y) * S::TOKENS);
    if (threadIdx.x == MATH_THREADS) {
        shared.summed.init(1);
        shared.ring.init(MATH_THREADS / 32);
    }
    __syncthreads();
    if (warpgroup == 2) {
        if (lane_index() == 0)
            load_cuts<S>(shared, p, in, plan);
        __syncwarp();
        if (gridDim.x > 1)
            cluster_sync_relaxed();
        return;
    }

    if (threadIdx.x == 0)
        shared.summed.arrive_expecting(incoming_bytes<S>(plan.n_cuts, n_tokens));
    const share mine = share_of<S>(p, plan, warpgroup);
    const finisher<S> finish(p, mine);
    cut_math<S> math = {plan.n_stages};
    if constexpr (S::LONG)
        math.add_panels_by_cuts(shared, p, mine, plan.cut_panels / 2, warpgroup);
    else
        math.add_panels(shared, p, mine, warpgroup);

    /* The sums take the ring's place, so every block must be done with that before any are sent. */
    gridDim.x > 1 ? cluster_sync_relaxed() : barrier_sync(1, MATH_THREADS);
    send_sums<S>(shared, math.total, mine, plan.n_cuts, n_tokens, warpgroup);
    if constexpr (S::NARROW) /* Only there do sums pass between a block's own threads. */
        barrier_sync(1, MATH_THREADS);
    shared.summed.wait(0);
    finish.run(shared, p, mine, plan.n_cuts, n_tokens, warpgroup);
}

template <typename S>
void launch_shaped(cuda_device &device, const gemm_params &p, plan plan)
{
    const int n_ranks = plan.n_cuts / S::CUTS_HERE;
    const dim3 grid(n_ranks, CEIL_DIV(p.n_rows, S::TOKENS),
                    CEIL_DIV(p.w.n, S::BLOCKS * WEIGHT_TILE) * S::CUTS_HERE);
    const bool has_own_sm = n_ranks <= 2 && device.can_spread(grid);
    /* A feed-forward's long GEMMs follow only norms, so they need leave no room for the kernels beside them. */
    const bool fills_sm = has_own_sm && (S::BLOCKS == 2 || S::NARROW) && plan.cut_panels >= 2 * S::MAX_STAGES;
    const int room = S::BLOCKS_PER_SM == 1 || fills_sm ? MAX_SHARED_BYTES : UNSHARED_SM_BYTES - 1024;
    plan.n_stages =
        MIN(S::MAX_STAGES, (room - int(sizeof(typename S::shared))) / int(sizeof(typename S::stage)));
    plan.releases_early = has_own_sm && S::BLOCKS == 1 && plan.n_cuts == 1;
    const int shared_bytes = MAX(S::shared_bytes(plan.n_stages), has_own_sm ? UNSHARED_SM_BYTES : 0);
    device.launch<split_k_kernel<S>>({grid, THREADS, shared_bytes, n_ranks}, p,
                                     input_map(device, p, S::TOKENS), plan);
}

/* One, two or four cuts: enough to give each SM of a full Hopper chip about one block, so long as each has a few panels.
 * More long tiles than the chip holds are halved, since the last ones would leave it half idle for long. */
plan plan_cuts(int n_tiles, int n_panels)
{
    constexpr int FULL_CHIP_SMS = 132, MIN_PANELS = 4, LONG_PANELS = 128;
    const int fewest = n_tiles > 2 * FULL_CHIP_SMS && n_panels >= LONG_PANELS ? 2 : 1;
    const int n_filling = MIN(FULL_CHIP_SMS / n_tiles, n_panels / MIN_PANELS);
    const int n_cuts = n_filling >= MAX_CUTS ? MAX_CUTS : n_filling >= 2 ? 2 : fewest;
    return {n_cuts, CEIL_DIV(n_panels, n_cuts), 0, false};
}

/* Tiles of 64 tokens while they make one wave, and otherwise of 128. */
template <bool Fp8>
void launch_long(cuda_device &device, const gemm_params &p, const plan &cuts)
{
    const plan plan = {cuts.n_cuts / 2, 2 * cuts.cut_panels, 0, false};
    if (plan.n_cuts * CEIL_DIV(p.n_rows, 64) * CEIL_DIV(p.w.n, WEIGHT_TILE) <= device.n_sms)
        launch_shaped<shape<Fp8, 1, 64, LONG_BLOCK, GLU_SILU>>(device, p, plan);
    else
        launch_shaped<shape<Fp8, 1, 128, LONG_BLOCK, GLU_SILU>>(device, p, plan);
}

template <bool Fp8, int Blocks, glu_kind Glu = GLU_SILU, int Tokens = 8>
void launch_split_k(cuda_device &device, const gemm_params &p)
{
    if constexpr (Tokens < 64) {
        if (p.n_rows > Tokens)
            return launch_split_k<Fp8, Blocks, Glu, 2 * Tokens>(device, p);
    }
    const int n_panels = gemm_panels<Fp8>(p.w.k);
    const plan plan = plan_cuts(CEIL_DIV(p.w.n, Blocks * WEIGHT_TILE), n_panels);
    if (plan.n_cuts == 1 && p.n_rows > Tokens)
        return gemm_data_parallel(device, p); /* The same additions in the same order, on a larger tile. */
    if constexpr (Blocks == 1) {
        if (p.n_rows > Tokens)
            return launch_long<Fp8>(device, p, plan);
        const bool is_small = Tokens == 8 && 2 * MAX_CUTS * CEIL_DIV(p.w.n, WEIGHT_TILE) <= device.n_sms;
        if (plan.n_cuts == MAX_CUTS && n_panels % plan.n_cuts == 0 && !is_small)
            return launch_shaped<shape<Fp8, Blocks, Tokens, NARROW_BLOCK, Glu>>(device, p, plan);
    }
    launch_shaped<shape<Fp8, Blocks, Tokens, WIDE_BLOCK, Glu>>(device, p, plan);
}

} // namespace

void gemm_split_k(cuda_device &device, const gemm_params &p)
{
    const bool fp8 = p.w.format == WEIGHTS_FP8;
    if (p.epilogue == GEMM_GLU && p.glu.kind == GLU_GELU)
        fp8 ? launch_split_k<true, 2, GLU_GELU>(device, p) : launch_split_k<false, 2, GLU_GELU>(device, p);
    else if (p.epilogue == GEMM_GLU)
        fp8 ? launch_split_k<true, 2>(device, p) : launch_split_k<false, 2>(device, p);
    else
        fp8 ? launch_split_k<true, 1>(device, p) : launch_split_k<false, 1>(device, p);
}
