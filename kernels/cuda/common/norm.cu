/* What makes a GEMM's input: the residual update with its RMS norm, and plain quantisation. */
#include "kernels/cuda/common/numbers.cuh"
#include "kernels/cuda/common/ops.cuh"

namespace
{

/* A norm of the delta holds a second set of weights, which would spill from 64 registers. */
template <bool NormalisesDelta>
constexpr int MAX_THREADS = NormalisesDelta ? 512 : 1024;
constexpr int ADD_THREADS = 512;
constexpr int QUANTIZE_THREADS = 128, QUANTIZE_ROWS = 4;

/* store_floats() for the whole warp, of the columns before `width`. Neighbouring lanes trade halves, so that each
 * instruction writes whole sectors, which L2 takes at twice the rate. */
__device__ __forceinline__ void store_in_sectors(float *row, int column, int width, const float (&x)[8])
{
    const bool odd = threadIdx.x % 2;
    const auto trade = [&](int i) { return __shfl_xor_sync(ALL_LANES, odd ? x[i] : x[4 + i], 1); };
    const float4 traded = make_float4(trade(0), trade(1), trade(2), trade(3));
    const int first = column & ~15;
    float4 *to = reinterpret_cast<float4 *>(row + first) + odd;
    if (first < width)
        to[0] = odd ? traded : make_float4(x[0], x[1], x[2], x[3]);
    if (first + 8 < width)
        to[2] = odd ? make_float4(x[4], x[5], x[6], x[7]) : traded;
}

/* Grid: a block per row, which stays in registers, Vectors times 8 columns to a thread.
 * In decode the cost is one round of loads and one barrier; the weights are there before the wait ends. */
template <int Vectors, bool NormalisesDelta>
__global__ void __launch_bounds__(MAX_THREADS<NormalisesDelta>)
    norm_kernel(const __grid_constant__ norm_params p)
{
    grid_release();
    const int row = int(blockIdx.x);
    int columns[Vectors];
    float weights[Vectors][8] = {}, delta_weights[Vectors][8] = {}, x[Vectors][8] = {};
#pragma unroll
    for (int v = 0; v < Vectors; v++) {
        columns[v] = int(v * blockDim.x + threadIdx.x) * 8;
        if (columns[v] < p.width)
            load_floats(weights[v], p.weight + columns[v]);
        if (NormalisesDelta && columns[v] < p.width)
            load_floats(delta_weights[v], p.delta_weight + columns[v]);
    }
    grid_wait();

    const int source = p.rows ? p.rows[row] : row;
    float *residual = p.residual + int64_t(source) * p.width;
    uint4 deltas[Vectors] = {};
#pragma unroll
    for (int v = 0; v < Vectors; v++) {
        if (columns[v] < p.width)
            load_floats(x[v], residual + columns[v]);
        if (columns[v] < p.width && p.delta.data)
            deltas[v] = *reinterpret_cast<const uint4 *>(element_at<uint16_t>(p.delta, source, columns[v]));
    }
    auto &of_warps = shared_memory<float[2][32]>();
    float delta_scale = p.delta_scale;
    const float sum_scale = NormalisesDelta && p.sum_scale ? *p.sum_scale : 1;
    if constexpr (NormalisesDelta) {
        float delta_squares = 0;
#pragma unroll
        for (int v = 0; v < Vectors; v++)
            delta_squares += sum_of_squares(deltas[v]);
        delta_scale *= inverse_rms(block_sum(delta_squares, of_warps[1]), p.width, p.delta_eps);
    }
    float squares = 0;
#pragma unroll
    for (int v = 0; v < Vectors; v++) {
        float delta[8];
        unpack_bf16(delta, deltas[v]);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            x[v][i] = fmaf(delta_scale, NormalisesDelta ? delta[i] * delta_weights[v][i] : delta[i], x[v][i]);
            if constexpr (NormalisesDelta)
                x[v][i] *= sum_scale;
            squares = fmaf(x[v][i], x[v][i], squares);
        }
        if (p.delta.data && !p.rows)
            store_in_sectors(residual, columns[v], p.width, x[v]);
    }

    const float scale = p.out_scale * inverse_rms(block_sum(squares, of_warps[0]), p.width, p.eps);
#pragma unroll
    for (int v = 0; v < Vectors; v++) {
#pragma unroll
        for (int i = 0; i < 8; i++)
            x[v][i] *= scale * weights[v][i];
        store_activations(p.out, row, columns[v], x[v], columns[v] < p.width);
    }
}

/* Grid: a block per row. A thread reads its columns twice, the second time from L1. */
__global__ void __launch_bounds__(ADD_THREADS) add_norms_kernel(const __grid_constant__ add_norms_params p)
{
    grid_release();
    grid_wait();
    const int row = int(blockIdx.x), first = int(threadIdx.x) * 8, step = int(blockDim.x) * 8;
    const auto load = [&](int term, int column) {
        return *reinterpret_cast<const uint4 *>(element_at<uint16_t>(p.in[term], row, column));
    };
    float scales[2] = {};
    for (int column = first; column < p.width; column += step) {
        scales[0] += sum_of_squares(load(0, column));
        scales[1] += sum_of_squares(load(1, column));
    }
#pragma unroll
    for (int term = 0; term < 2; term++)
        scales[term] =
            inverse_rms(block_sum(scales[term], shared_memory<float[2][32]>()[term]), p.width, p.eps);
    for (int column = first; column < p.width; column += step) {
        float sum[8] = {}, x[8], weights[8];
#pragma unroll
        for (int term = 0; term < 2; term++) {
            load_floats(weights, p.weights[term] + column);
            unpack_bf16(x, load(term, column));
#pragma unroll
            for (int i = 0; i < 8; i++)
                sum[i] = fmaf(x[i] * scales[term], weights[i], sum[i]);
        }
        *reinterpret_cast<uint4 *>(element_at<uint16_t>(p.out, row, column)) = pack_bf16(sum);
    }
}

/* Grid: (4 rows, 1024 columns). A thread's four loads are in flight together. */
__global__ void __launch_bounds__(QUANTIZE_THREADS) quantize_kernel(const __grid_constant__ quantize_params p)
{
    grid_release();
    grid_wait();
    const int first_row = int(blockIdx.x) * QUANTIZE_ROWS;
    const int column = int(blockIdx.y * QUANTIZE_THREADS + threadIdx.x) * 8;
    uint4 vectors[QUANTIZE_ROWS] = {};
#pragma unroll
    for (int r = 0; r < QUANTIZE_ROWS; r++) {
        if (first_row + r < p.n_rows && column < p.width)
            vectors[r] = *reinterpret_cast<const uint4 *>(element_at<uint16_t>(p.in, first_row + r, column));
    }
#pragma unroll
    for (int r = 0; r < QUANTIZE_ROWS; r++) {
        if (first_row + r >= p.n_rows)
            return;
        float x[8];
        unpack_bf16(x, vectors[r]);
#pragma unroll
        for (int i = 0; i < 8; i++)
            x[i] = column + i < p.width ? x[i] : 0;
        store_activations(p.out, first_row + r, column, x, column < p.width);
    }
}

/* Doubles Vectors until a row fits one block. A block of single vectors has at most 512 threads. */
template <bool NormalisesDelta, int Vectors = 1>
void launch_norm(cuda_device &gpu, const norm_params &p)
{
    constexpr int MAX_WIDTH = Vectors == 1 ? 4096 : Vectors * 8 * MAX_THREADS<NormalisesDelta>;
    if constexpr (MAX_WIDTH < MAX_NORM_WIDTH) {
        if (p.width > MAX_WIDTH)
            return launch_norm<NormalisesDelta, 2 * Vectors>(gpu, p);
    }
    const int n_threads = 32 * CEIL_DIV(p.width, Vectors * 8 * 32);
    gpu.launch<norm_kernel<Vectors, NormalisesDelta>>({dim3(p.n_rows), n_threads, sizeof(float[2][32])}, p);
}

} // namespace

void cuda_norm(device *base, const norm_params *params)
{
    const norm_params &p = *params;
    assert(p.n_rows > 0 && p.width % 8 == 0 && p.width <= MAX_NORM_WIDTH);
    assert(p.out.type == DTYPE_BF16 || p.out.type == DTYPE_FP8);
    assert(!p.delta.data || p.delta.type == DTYPE_BF16);
    if (p.delta.data && p.delta_weight)
        launch_norm<true>(cuda_device::of(base), p);
    else
        launch_norm<false>(cuda_device::of(base), p);
}

void cuda_add_norms(device *base, const add_norms_params *params)
{
    const add_norms_params &p = *params;
    assert(p.n_rows > 0 && p.width % 8 == 0);
    const int n_threads = MIN(ROUND_UP(p.width / 8, 32), ADD_THREADS);
    cuda_device::of(base).launch<add_norms_kernel>({dim3(p.n_rows), n_threads, sizeof(float[2][32])}, p);
}

void cuda_quantize(device *base, const quantize_params *params)
{
    const quantize_params &p = *params;
    assert(p.n_rows > 0 && p.in.type == DTYPE_BF16 && p.out.type == DTYPE_FP8);
    const dim3 grid(CEIL_DIV(p.n_rows, QUANTIZE_ROWS), CEIL_DIV(p.width, QUANTIZE_THREADS * 8));
    cuda_device::of(base).launch<quantize_kernel>({grid, QUANTIZE_THREADS}, p);
}
