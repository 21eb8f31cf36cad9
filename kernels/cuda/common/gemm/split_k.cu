/* The widening GEMM for few rows, whose time is that of reading the weights.
 * Grid:  (tokens, strip of a pair of block rows, segment). Strips are thin enough to fill the chip with the cuts
 *        of a sum in one block, so no sum leaves its block.
 * Warps: one for each cut. They share nothing until the end: each has a ring of weights, which it fills before
 *        grid_wait(), and takes its tokens from L2 straight into registers, one tile ahead.
 * Edge:  a row may hold NaN past k, so the last tile is masked. Tokens past the last repeat it.
 * Check: tests/kernels, against fp64 and bit for bit against the data-parallel kernel. */
#include "kernels/cuda/common/gemm/epilogue.cuh"
#include "kernels/cuda/common/gemm/strip.cuh"

namespace
{

template <weight_format WeightFormat, bool IsReordered, int TokenGroups>
struct shape {
    static constexpr weight_format FORMAT = WeightFormat;
    static constexpr bool REORDERED = IsReordered;
    static constexpr int GROUPS = TokenGroups, TOKENS = 8 * GROUPS;
    static constexpr int ORDERS = REORDERED ? 2 : 1; /* Each block row may have its own. */
    static constexpr bool LOADS_TOGETHER = GROUPS == 1 && !REORDERED;

    using source = strip_source<FORMAT>;
    /* One or two tiles. A longer ring only holds up the first tokens, which queue behind it. */
    static constexpr int SLOTS =
        (FORMAT == WEIGHTS_BF16 || (FORMAT == WEIGHTS_FP8 && GROUPS == 1) ? 1 : 2) * TILE_STEPS;

    union warp_shared {
        typename source::slot ring[SLOTS];
        staged_sums<FORMAT, TOKENS> staged;
    };
    static_assert(MAX_JOB_CUTS * sizeof(warp_shared) <= SM80_SHARED_BYTES);
};

/* A lane's inputs for one tile. */
template <typename S>
struct tile_inputs {
    const uint16_t *rows[S::GROUPS];
    uint4 x[TILE_STEPS][S::GROUPS][S::ORDERS][STEP_CHUNKS];

    __device__ tile_inputs(const gemm_job &job, const job_part &part, int first_token)
    {
        const int first_row = job.n_repeated_rows ? part.first_row % job.n_repeated_rows : part.first_row;
#pragma unroll
        for (int group = 0; group < S::GROUPS; group++) {
            const int token = min(first_token + 8 * group + lane_index() / 4, part.n_rows - 1);
            rows[group] = element_at<uint16_t>(job.in, first_row + token, 0);
        }
    }

    __device__ static int first_input(int tile, int step, int chunk)
    {
        return tile * WEIGHT_TILE + step * STEP_INPUTS + chunk * CHUNK_INPUTS + lane_index() % 4 * 8;
    }

    __device__ __forceinline__ void load(const job_part &part, int tile, int step, int group)
    {
#pragma unroll
        for (int i = 0; i < S::ORDERS * STEP_CHUNKS; i++) {
            const int first = first_input(tile, step, i % STEP_CHUNKS);
            x[step][group][i / STEP_CHUNKS][i % STEP_CHUNKS] =
                S::REORDERED ? gather_inputs(rows[group], part.stack->w, part.blocks[i / STEP_CHUNKS], first)
                             : *reinterpret_cast<const uint4 *>(rows[group] + first);
        }
    }

    __device__ __forceinline__ void load(const job_part &part, int tile)
    {
#pragma unroll
        for (int i = 0; i < TILE_STEPS * S::GROUPS; i++)
            load(part, tile, i / S::GROUPS, i % S::GROUPS);
    }

    __device__ __forceinline__ void mask(int tile, int k)
    {
#pragma unroll
        for (int i = 0; i < TILE_STEPS * STEP_CHUNKS; i++) {
            const int n_valid = k - first_input(tile, i / STEP_CHUNKS, i % STEP_CHUNKS);
            const auto kept = [&](int first) {
                return n_valid > first + 1 ? ~0U : n_valid > first ? 0xffff : 0;
            };
#pragma unroll
            for (auto &of_group : x[i / STEP_CHUNKS]) {
                uint4 &vector = of_group[0][i % STEP_CHUNKS];
                vector.x &= kept(0), vector.y &= kept(2), vector.z &= kept(4), vector.w &= kept(6);
            }
        }
    }
};

template <typename S>
__device__ __forceinline__ void multiply_cut(float (&total)[2][S::GROUPS][4], typename S::warp_shared &shared,
                                             const gemm_job &job, const job_part &part, int strip, int cut,
                                             int first_token)
{
    constexpr int SPAN = strip_operands<S::FORMAT>::SPAN;
    const weights &w = part.stack->w;
    const int first = part.first_tile(cut, job.n_cuts), end = part.first_tile(cut + 1, job.n_cuts), k = w.k;
    const typename S::source source(w, part.blocks, strip);
    const auto has_scales = [](int step) { return step == 0 || S::source::STEP_SCALES; };
    const auto load_weights = [&](int slot, int tile, int step) {
        if (tile < end)
            source.load(shared.ring[slot], tile * TILE_STEPS + step, has_scales(step));
        async_commit();
    };
#pragma unroll 1
    for (int i = 0; i < S::SLOTS / TILE_STEPS; i++) {
        load_weights(i * TILE_STEPS, first + i, 0);
        load_weights(i * TILE_STEPS + 1, first + i, 1);
    }
    tile_inputs<S> inputs(job, part, first_token);
    grid_wait();
    inputs.load(part, first);

    int slot = 0;
#pragma unroll 1
    for (int tile = first; tile < end; tile++, slot = slot + TILE_STEPS == S::SLOTS ? 0 : slot + TILE_STEPS) {
        const int refill = tile + S::SLOTS / TILE_STEPS;
        /* Any sooner, and the next GEMM's first weights would hold up the loads that this one is waiting for. */
        if (refill >= end)
            grid_release();
        if (!S::REORDERED && (tile + 1) * WEIGHT_TILE > k)
            inputs.mask(tile, k);
        /* A warp can only wait for all of its loads at once. So where registers allow, a whole tile's start here. */
        const tile_inputs<S> copy = inputs, &current = S::LOADS_TOGETHER ? copy : inputs;
        const int next = min(tile + 1, end - 1);
        if (S::LOADS_TOGETHER)
            inputs.load(part, next);
        typename S::source::block_scales scales[2];
#pragma unroll
        for (int step = 0; step < TILE_STEPS; step++) {
            async_wait_groups<S::SLOTS - 1>();
            __syncwarp();
            strip_operands<S::FORMAT> operands[2];
#pragma unroll
            for (int b = 0; b < 2; b++) {
                if (has_scales(step))
                    scales[b] = S::source::read_scales(shared.ring[slot + step], b);
                S::source::widen(operands[b], shared.ring[slot + step], b, scales[b]);
            }
            __syncwarp();
            load_weights(slot + step, refill, step);
#pragma unroll
            for (int group = 0; group < S::GROUPS; group++) {
#pragma unroll
                for (int i = 0; i < 2 * STEP_CHUNKS / SPAN; i++) {
                    const int b = i % 2, chunk = i / 2 * SPAN;
                    operands[b].multiply(total[b][group], chunk,
                                         &current.x[step][group][b % S::ORDERS][chunk]);
                }
                if (!S::LOADS_TOGETHER)
                    inputs.load(part, next, step, group);
            }
        }
    }
}

template <typename S>
__global__ void __launch_bounds__(32 * MAX_JOB_CUTS, S::GROUPS <= 2 && !S::REORDERED ? 2 : 1)
    split_k_kernel(const __grid_constant__ gemm_job job)
{
    if (job.waits_for_segments)
        grid_wait();
    const job_part part(job, int(blockIdx.z), int(blockIdx.y) / TILE_STRIPS);
    const int strip = int(blockIdx.y) % TILE_STRIPS, cut = warp_index();
    auto *shared = &shared_memory<typename S::warp_shared>();
#pragma unroll 1
    for (int first = int(blockIdx.x) * S::TOKENS; first < part.n_rows; first += int(gridDim.x) * S::TOKENS) {
        const output_terms terms(job, part, strip);
        float total[2][S::GROUPS][4] = {};
        multiply_cut<S>(total, shared[cut], job, part, strip, cut, first);
        shared[cut].staged.put(terms);
#pragma unroll
        for (int i = 0; i < 2 * S::GROUPS; i++)
            shared[cut].staged.put(i % 2, i / 2, total[i % 2][i / 2]);
        __syncthreads();
#pragma unroll 1
        for (int token = int(threadIdx.x) / 4; token < min(S::TOKENS, part.n_rows - first);
             token += int(blockDim.x) / 4) {
            lane_outputs sums = {};
#pragma unroll
            for (int i = 0; i < MAX_JOB_CUTS; i++)
                sums.add(i < job.n_cuts ? lane_outputs::from(shared[i].staged.tokens[token].sums)
                                        : lane_outputs{});
            shared[cut].staged.finish(job, part, strip, first + token, sums);
        }
        __syncthreads();
    }
}

/* Gathered inputs take twice the registers, so they come 8 tokens at a time. */
template <weight_format Format, bool Reordered, int Groups = 1>
void launch_split_k(cuda_device &device, const gemm_job &job)
{
    using S = shape<Format, Reordered, Groups>;
    if constexpr (!Reordered && Groups < 4) {
        if (job.usual_segment_rows > S::TOKENS)
            return launch_split_k<Format, Reordered, 2 * Groups>(device, job);
    }
    const dim3 grid(CEIL_DIV(job.usual_segment_rows, S::TOKENS), count_pairs(job) * TILE_STRIPS,
                    job.max_segments);
    device.launch<split_k_kernel<S>>(
        {grid, 32 * job.n_cuts,
         device.can_spread(grid) ? UNSHARED_SM_BYTES : job.n_cuts * int(sizeof(typename S::warp_shared))},
        job);
}

} // namespace

void run_job_split_k(cuda_device &device, const gemm_job &job)
{
    with_format(job.stacks[0].w,
                [&](auto format, auto reordered) { launch_split_k<format, reordered>(device, job); });
}
