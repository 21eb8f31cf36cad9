/* The widening GEMM for many rows, whose time is that of the tensor cores.
 * Tile:  128 tokens by a pair of block rows, or 64 tokens by half of a pair. One block does all of k, and the
 *        small tile can add it up cut by cut, as the split-K kernel does.
 * Grid:  (tokens, outputs, segment), so the blocks in flight share a segment's rows and some weights in L2.
 * Warps: each has one strip of both block rows and all of the tokens, so no weight is widened twice.
 * Check: tests/kernels, against fp64 and bit for bit against the split-K kernel. */
#include "kernels/cuda/common/gemm/epilogue.cuh"
#include "kernels/cuda/common/gemm/strip.cuh"

namespace
{

constexpr int STEP_VECTORS = STEP_INPUTS / 8;

template <weight_format WeightFormat, bool IsReordered, bool IsLarge>
struct shape {
    static constexpr weight_format FORMAT = WeightFormat;
    static constexpr bool REORDERED = IsReordered, LARGE = IsLarge;
    static constexpr int WARPS = LARGE ? TILE_STRIPS : TILE_STRIPS / 2, THREADS = 32 * WARPS;
    static constexpr int TOKENS = LARGE ? 128 : 64, BLOCKS_PER_SM = LARGE ? 1 : 2;
    static constexpr int ORDERS = REORDERED ? 2 : 1; /* Each block row may have its own. */

    using source = strip_source<FORMAT>;
    struct alignas(128) stage {
        step_row in[ORDERS][TOKENS];
        typename source::slot strips[WARPS];
    };
    /* An SM keeps 1 KiB for each block. */
    static constexpr int STAGES = ((SM80_SHARED_BYTES + 1024) / BLOCKS_PER_SM - 1024) / int(sizeof(stage));
    static_assert(STAGES >= 2);

    union shared {
        stage stages[STAGES];
        staged_sums<FORMAT, 32> sums[WARPS];
    };
};

/* A thread's part in filling the stages. Past k and past the last token it gives zeros. */
template <typename S>
struct stage_loader {
    static constexpr int TOKENS_AT_ONCE = S::THREADS / STEP_VECTORS;

    const job_part &part;
    typename S::source source;
    const uint16_t *first_row;
    int row_step, n_tokens, k; /* n_tokens counts from this thread's first. */

    __device__ stage_loader(const activations &in, const job_part &of_job, int strip, int first_token)
        : part(of_job), source(part.stack->w, part.blocks, strip),
          first_row(element_at<uint16_t>(in, part.first_row + first_token + token(), 0)),
          row_step(TOKENS_AT_ONCE * in.stride), n_tokens(part.n_rows - first_token - token()),
          k(part.stack->w.k)
    {
    }

    __device__ static int token()
    {
        return int(threadIdx.x) / STEP_VECTORS;
    }

    __device__ __forceinline__ void load(typename S::stage &to, int step) const
    {
        if (step < ROUND_UP(k, WEIGHT_TILE) / STEP_INPUTS) {
            source.load(to.strips[threadIdx.x / 32], step, true);
            load_inputs(to, step);
        }
        async_commit();
    }

    __device__ __forceinline__ void load_inputs(typename S::stage &to, int step) const
    {
        const int vector = int(threadIdx.x) % STEP_VECTORS, first = step * STEP_INPUTS + 8 * vector;
        const int size_bytes = 2 * max(min(k - first, 8), 0), place = step_row::place(token(), vector);
#pragma unroll
        for (int i = 0; i < S::TOKENS / TOKENS_AT_ONCE; i++) {
            const int offset = i * TOKENS_AT_ONCE;
            const uint16_t *row = first_row + i * row_step;
#pragma unroll
            for (int b = 0; S::REORDERED && b < S::ORDERS; b++)
                to.in[b][token() + offset].vectors[place] =
                    offset < n_tokens ? gather_inputs(row, part.stack->w, part.blocks[b], first) : uint4{};
            if (!S::REORDERED)
                async_load_head(&to.in[0][token() + offset].vectors[place], row + first,
                                offset < n_tokens ? size_bytes : 0);
        }
    }
};

/* A tile skips the runs of tokens that it lacks, since an expert often has few. */
template <typename S>
__device__ __forceinline__ void multiply_step(float (&total)[2][S::TOKENS / 2],
                                              const typename S::stage &stage, int n_tokens)
{
    constexpr int SPAN = strip_operands<S::FORMAT>::SPAN;
    /* Short runs also keep the compiler from starting more products than it has registers to scale. */
    constexpr int RUN_TOKENS = S::FORMAT == WEIGHTS_INT4_G32 ? S::TOKENS / 4 : S::TOKENS / 2;
    const int lane = lane_index();
    strip_operands<S::FORMAT> operands[2];
    const auto &strip = stage.strips[threadIdx.x / 32];
#pragma unroll
    for (int b = 0; b < 2; b++)
        S::source::widen(operands[b], strip, b, S::source::read_scales(strip, b));
#pragma unroll
    for (int first = 0; first < S::TOKENS; first += RUN_TOKENS) {
        if (first > 0 && first >= n_tokens)
            break;
#pragma unroll
        for (int i = 0; i < STEP_CHUNKS / SPAN * RUN_TOKENS / 8; i++) {
            const int chunk = i / (RUN_TOKENS / 8) * SPAN, token = first + i * 8 % RUN_TOKENS;
            uint4 x[S::ORDERS][SPAN];
#pragma unroll
            for (int j = 0; j < S::ORDERS * SPAN; j++)
                x[j / SPAN][j % SPAN] = stage.in[j / SPAN][token + lane / 4].of_lane(chunk + j % SPAN);
            operands[0].multiply(total[0] + token / 2, chunk, x[0]);
            operands[1].multiply(total[1] + token / 2, chunk, x[S::ORDERS - 1]);
        }
    }
}

template <typename S>
__global__ void __launch_bounds__(S::THREADS, S::BLOCKS_PER_SM)
    data_parallel_kernel(const __grid_constant__ gemm_job job)
{
    grid_wait();
    grid_release();
    auto &shared = shared_memory<typename S::shared>();
    const int first_strip = int(blockIdx.y) * S::WARPS, first_token = int(blockIdx.x) * S::TOKENS;
    const int strip = first_strip % TILE_STRIPS + int(threadIdx.x) / 32;
    const job_part part(job, int(blockIdx.z), first_strip / TILE_STRIPS);
    if (first_token >= part.n_rows)
        return;

    const stage_loader<S> loader(job.in, part, strip, first_token);
#pragma unroll 1
    for (int step = 0; step < S::STAGES - 1; step++)
        loader.load(shared.stages[step], step);

    const int n_cuts = S::LARGE ? 1 : job.n_cuts;
    int step = 0, slot = 0, free_slot = S::STAGES - 1;
    float total[2][S::TOKENS / 2] = {};
#pragma unroll 1
    for (int cut = 0; cut < n_cuts; cut++) {
        float of_cut[2][S::TOKENS / 2] = {};
#pragma unroll 1
        for (const int end = part.first_tile(cut + 1, n_cuts) * TILE_STEPS; step < end; step++) {
            async_wait_groups<S::STAGES - 2>();
            __syncthreads();
            loader.load(shared.stages[free_slot], step + S::STAGES - 1);
            multiply_step<S>(S::LARGE ? total : of_cut, shared.stages[slot], part.n_rows - first_token);
            free_slot = slot;
            slot = slot + 1 == S::STAGES ? 0 : slot + 1;
        }
#pragma unroll
        for (int i = 0; !S::LARGE && i < S::TOKENS; i++)
            total[i % 2][i / 2] += of_cut[i % 2][i / 2];
    }
    __syncthreads();
    finish_strips(total, shared.sums[threadIdx.x / 32], job, part, strip, first_token);
}

template <typename S>
void launch_shaped(cuda_device &device, const gemm_job &job)
{
    const dim3 grid(CEIL_DIV(job.max_segment_rows, S::TOKENS), count_pairs(job) * TILE_STRIPS / S::WARPS,
                    job.max_segments);
    device.launch<data_parallel_kernel<S>>({grid, S::THREADS, sizeof(typename S::shared)}, job);
}

/* The large tile reads half as much from L2, but needs enough work that its last wave matters little. */
bool takes_large_tile(const cuda_device &device, const gemm_job &job)
{
    const int n_tiles = job.usual_segments * CEIL_DIV(job.usual_segment_rows, 128) * count_pairs(job);
    return job.n_cuts == 1 && job.usual_segment_rows > 96 && n_tiles >= 2 * device.n_sms;
}

template <weight_format Format, bool Reordered>
void launch_data_parallel(cuda_device &device, const gemm_job &job)
{
    if constexpr (!Reordered) {
        if (takes_large_tile(device, job))
            return launch_shaped<shape<Format, false, true>>(device, job);
    }
    launch_shaped<shape<Format, Reordered, false>>(device, job);
}

} // namespace

void run_job_data_parallel(cuda_device &device, const gemm_job &job)
{
    assert(!job.n_repeated_rows);
    with_format(job.stacks[0].w,
                [&](auto format, auto reordered) { launch_data_parallel<format, reordered>(device, job); });
}
