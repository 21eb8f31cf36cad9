/* The gates of prefill rows: a narrow GEMM in bf16 on the residual stream, whose reading is all that it costs.
 * Grid:  (4 to 64 value heads, 64 rows). A block takes 256 columns at a time, and shares their weights.
 * Warps: a warp has 16 rows and half of those columns, which go from global memory straight into fragments, one
 *        turn ahead. A lane's 8 columns are two runs of 4 in both operands, which only renumbers the terms.
 * Check: tests/kernels, the prefill rows of the gated-delta cases. */
#include "kernels/cuda/common/gated_delta/gated_delta.cuh"
#include "kernels/cuda/hw/async.cuh"
#include "kernels/cuda/hw/mma.cuh"

namespace
{

constexpr int WARPS = 8, THREADS = 32 * WARPS, ROWS = 64, HEADS = 64, COLUMNS = 256;
constexpr int STEPS = COLUMNS / 2 / 32;
constexpr int TILES = HEADS / 4; /* A tile has the b and the a of four heads. */

/* Rows are padded, to spread a fragment over the banks. */
struct gates_shared {
    union {
        uint16_t weights[2 * HEADS][COLUMNS + 16];
        float2 products[2][HEADS][ROWS + 4]; /* Each half's, at the end. */
    };
    float squares[2][ROWS];
    const uint16_t *weight_rows[2 * HEADS];
};

struct share {
    int first_head, n_heads, first_row;
    int row, half; /* The upper of a lane's two rows in the block, and the warp's half of the columns. */

    __device__ share(const delta_job &p, int block_heads)
        : first_head(int(blockIdx.x) * block_heads),
          n_heads(min(block_heads, p.shape.n_value_heads - first_head)), first_row(int(blockIdx.y) * ROWS),
          row(int(threadIdx.x / 64) * 16 + lane_index() / 4), half(int(threadIdx.x / 32 % 2))
    {
    }

    /* The lane's second run lies 16 columns on, so that each load takes whole sectors. */
    __device__ int column(int step) const
    {
        return half * (COLUMNS / 2) + 32 * step + lane_index() % 4 * 4;
    }
};

/* A lane's 8 columns of both its rows, and of the norm's weight. */
struct inputs {
    float x[2][8], norm[8];
};

/* Rows past the last repeat it, and columns past the last are zeros. */
__device__ __forceinline__ inputs load_inputs(const delta_job &p, const share &mine, int column)
{
    const auto load = [&](float(&to)[8], const float *row) {
#pragma unroll
        for (int run = 0; run < 2; run++) {
            const int first = column + 16 * run;
            const float4 v =
                first < p.shape.hidden_size ? *reinterpret_cast<const float4 *>(row + first) : float4{};
            to[4 * run] = v.x, to[4 * run + 1] = v.y, to[4 * run + 2] = v.z, to[4 * run + 3] = v.w;
        }
    };
    inputs in;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const int row = min(mine.first_row + mine.row + 8 * i, p.batch.n_rows - 1);
        load(in.x[i], p.gates.residual + int64_t(row) * p.shape.hidden_size);
    }
    load(in.norm, p.gates.norm_weight);
    return in;
}

/* Columns past the last repeat the last 8, since they only meet zeros. */
__device__ __forceinline__ void request_weights(gates_shared &shared, const delta_job &p, const share &mine,
                                                int first_column)
{
    const int column = 8 * lane_index(), source = min(first_column + column, p.shape.hidden_size - 8);
#pragma unroll 4
    for (int row = int(threadIdx.x / 32); row < ROUND_UP(2 * mine.n_heads, 8); row += WARPS)
        async_load(&shared.weights[row][column], shared.weight_rows[row] + source);
}

__device__ __forceinline__ void multiply(float (&products)[TILES][4], float (&squares)[2],
                                         gates_shared &shared, const delta_job &p, const share &mine)
{
    inputs next[STEPS];
#pragma unroll
    for (int step = 0; step < STEPS; step++)
        next[step] = load_inputs(p, mine, mine.column(step));
#pragma unroll 1
    for (int first = 0; first < p.shape.hidden_size; first += COLUMNS) {
        __syncthreads();
        request_weights(shared, p, mine, first);
        uint4 packed[STEPS][2];
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            inputs &in = next[step];
#pragma unroll
            for (int i = 0; i < 16; i++) {
                float &x = in.x[i / 8][i % 8];
                squares[i / 8] = fmaf(x, x, squares[i / 8]);
                x *= in.norm[i % 8];
            }
            packed[step][0] = pack_bf16(in.x[0]);
            packed[step][1] = pack_bf16(in.x[1]);
            in = load_inputs(p, mine, first + COLUMNS + mine.column(step));
        }
        async_wait();
        __syncthreads();
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            if (4 * tile >= mine.n_heads)
                break;
#pragma unroll
            for (int step = 0; step < STEPS; step++) {
                const uint4 top = packed[step][0], bottom = packed[step][1];
                const auto *w = reinterpret_cast<const uint2 *>(
                    &shared.weights[8 * tile + lane_index() / 4][mine.column(step)]);
                mma_bf16(products[tile], {top.x, bottom.x, top.y, bottom.y}, w[0].x, w[0].y);
                mma_bf16(products[tile], {top.z, bottom.z, top.w, bottom.w}, w[4].x, w[4].y);
            }
        }
    }
}

__global__ void __launch_bounds__(THREADS, 1)
    delta_gates_kernel(const __grid_constant__ delta_job p, int block_heads)
{
    grid_release();
    auto &shared = shared_memory<gates_shared>();
    const share mine(p, block_heads);
    if (const int row = int(threadIdx.x); row < 2 * HEADS) /* Heads past the last repeat it. */
        shared.weight_rows[row] = static_cast<const uint16_t *>(row % 2 ? p.gates.a : p.gates.b) +
                                  p.gate_row_offset(mine.first_head + min(row / 2, mine.n_heads - 1));
    grid_wait();

    float products[TILES][4] = {}, squares[2] = {};
    multiply(products, squares, shared, p, mine);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2; i++) {
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
            shared.products[mine.half][4 * tile + lane_index() % 4][mine.row + 8 * i] =
                make_float2(products[tile][2 * i], products[tile][2 * i + 1]);
        const float of_row = lanes_sum<4>(squares[i]);
        if (lane_index() % 4 == 0)
            shared.squares[mine.half][mine.row + 8 * i] = of_row;
    }
    __syncthreads();

    const int row = int(threadIdx.x % ROWS);
    if (mine.first_row + row >= p.batch.n_rows)
        return;
#pragma unroll 4
    for (int i = int(threadIdx.x / ROWS); i < mine.n_heads; i += THREADS / ROWS) {
        const float2 left = shared.products[0][i][row], right = shared.products[1][i][row];
        *p.gates_of(mine.first_head + i, mine.first_row + row) = head_gates(p, mine.first_head + i)(
            p, left.x + right.x, left.y + right.y, shared.squares[0][row] + shared.squares[1][row]);
    }
}

} // namespace

void delta_project_gates(cuda_device &gpu, const delta_job &job)
{
    const int n_heads = job.shape.n_value_heads, n_down = CEIL_DIV(job.batch.n_rows, ROWS);
    const int block_heads = MIN(ROUND_UP(CEIL_DIV(n_heads, MAX(gpu.n_sms / n_down, 1)), 4), HEADS);
    gpu.launch<delta_gates_kernel>(
        {dim3(CEIL_DIV(n_heads, block_heads), n_down), THREADS, sizeof(gates_shared)}, job, block_heads);
}
