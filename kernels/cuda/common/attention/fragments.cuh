/* Softmax attention on tensor-core fragments, for mma and wgmma alike.
 * A lane has two of a warp's 16 rows, `half` 0 and 1; four lanes share a row. Logits are in powers of two. */
#pragma once
#include "kernels/cuda/common/layout.cuh"
#include "kernels/cuda/common/numbers.cuh"
#include "kernels/cuda/hw/mma.cuh"

/* By Newton's method, as sqrt() cannot run at compile time. x is at least 1. */
constexpr double square_root(double x)
{
    double root = x;
    for (int i = 0; i < 32; i++)
        root = (root + x / root) / 2;
    return root;
}

template <int D>
constexpr float LOGIT_SCALE = LOG2_E *float(1 / square_root(D));

/* One row of a 16 x D operand from a plain row in global memory, in the cache's column order (kv_column). */
template <int Steps>
__device__ __forceinline__ void load_fragment_row(uint32_t (&a)[Steps][4], int half, const uint16_t *row)
{
#pragma unroll
    for (int j = 0; j < Steps / 2; j++) {
        const uint4 vector = *reinterpret_cast<const uint4 *>(row + 32 * j + lane_index() % 4 * 8);
        a[2 * j][half] = vector.x;
        a[2 * j][2 + half] = vector.y;
        a[2 * j + 1][half] = vector.z;
        a[2 * j + 1][2 + half] = vector.w;
    }
}

/* One token's heads as rows. The rows past the group repeat its last head. */
template <int Steps>
__device__ __forceinline__ void load_group(uint32_t (&a)[Steps][4], const uint16_t *heads, int group,
                                           int head_dim = 16 * Steps)
{
#pragma unroll
    for (int half = 0; half < 2; half++)
        load_fragment_row(a, half, heads + min(lane_index() / 4 + 8 * half, group - 1) * head_dim);
}

/* An operand that was put aside as a vector for each step, `stride` vectors apart. */
template <int Steps>
__device__ __forceinline__ void load_fragments(uint32_t (&a)[Steps][4], const uint4 *vectors, int stride)
{
#pragma unroll
    for (int step = 0; step < Steps; step++) {
        const uint4 vector = vectors[step * stride];
        a[step][0] = vector.x, a[step][1] = vector.y, a[step][2] = vector.z, a[step][3] = vector.w;
    }
}

/* Where an output accumulator keeps element e of the lane's j-th vector: columns 32 j + 8 (lane % 4) on. */
__device__ constexpr int output_index(int half, int j, int e)
{
    return 16 * j + e / 2 * 4 + 2 * half + e % 2;
}

template <int Count>
__device__ __forceinline__ void store_output_row(uint16_t *row, const float (&o)[Count], int half,
                                                 float factor)
{
#pragma unroll
    for (int j = 0; j < Count / 16; j++) {
        float x[8];
#pragma unroll
        for (int e = 0; e < 8; e++)
            x[e] = o[output_index(half, j, e)] * factor;
        *reinterpret_cast<uint4 *>(row + 32 * j + lane_index() % 4 * 8) = pack_bf16(x);
    }
}

/* Hides a row's columns past `last`, among the 2 Count columns that start at s[First]. */
template <int First, int Count, int Total>
__device__ __forceinline__ void mask_row(float (&s)[Total], int half, int last, float hidden = -INFINITY)
{
    last -= lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < Count / 2; i++) {
        if (i / 2 * 8 + i % 2 > last)
            s[First + i / 2 * 4 + 2 * half + i % 2] = hidden;
    }
}

/* Hides a row's columns from `from` to before `to`. */
template <int Count>
__device__ __forceinline__ void mask_gap(float (&s)[Count], int half, int from, int to)
{
    const unsigned width = max(to - from, 0);
    from -= lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < Count / 2; i++) {
        if (unsigned(i / 2 * 8 + i % 2 - from) < width)
            s[i / 2 * 4 + 2 * half + i % 2] = -INFINITY;
    }
}

/* Leaves both rows only one block of a page's keys, where blocks are smaller than pages. */
__device__ __forceinline__ void mask_to_block(float (&s)[PAGE_TOKENS / 2], int first_key, int block_tokens)
{
    if (block_tokens >= PAGE_TOKENS)
        return;
#pragma unroll
    for (int i = 0; i < PAGE_TOKENS / 2; i++) {
        if (unsigned(i / 4 * 8 - first_key) >= unsigned(block_tokens))
            s[i] = -INFINITY;
    }
}

constexpr float NO_PEAK = -1e30F; /* Finite, so that a row's first step may be all hidden too. */

/* The running softmax of a lane's two rows. A step whose logits are all hidden changes no bit of it. */
struct online_softmax {
    float peak[2] = {NO_PEAK, NO_PEAK};
    float sum[2] = {}; /* The sum over this lane's columns. */
    float decay[2];    /* The factor by which the last step shrank all earlier weights. */

    /* Turns products into weights. With one half, the lane's second row gets zeros. */
    template <int D, int Halves = 2, int Count>
    __device__ void step(float (&s)[Count])
    {
        decay[1] = 1;
#pragma unroll
        for (int half = 0; half < Halves; half++) {
            float even = s[2 * half], odd = s[2 * half + 1];
#pragma unroll
            for (int i = 4 + 2 * half; i < Count; i += 4) {
                even = fmaxf(even, s[i]);
                odd = fmaxf(odd, s[i + 1]);
            }
            const float top = fmaxf(peak[half], lanes_max<4>(fmaxf(even, odd)) * LOGIT_SCALE<D>);
            decay[half] = fast_exp2(peak[half] - top);
            peak[half] = top;
            sum[half] = __fmul_rn(sum[half], decay[half]);
        }
#pragma unroll
        for (int i = 0; i < Count; i++) {
            s[i] = i / 2 % 2 < Halves ? fast_exp2(fmaf(s[i], LOGIT_SCALE<D>, -peak[i / 2 % 2])) : 0;
            sum[i / 2 % 2] += s[i];
        }
    }

    template <int Count>
    __device__ void rescale(float (&o)[Count]) const
    {
#pragma unroll
        for (int i = 0; i < Count; i++)
            o[i] *= decay[i / 2 % 2];
    }

    struct result {
        float factor, log_sum; /* What normalises the output; log2 of the sum of 2^logit. */
    };

    __device__ result finish(int half) const
    {
        const float total = fmaxf(lanes_sum<4>(sum[half]), 1e-30F); /* A row that saw nothing gives 0. */
        return {fast_reciprocal(total), peak[half] + fast_log2(total)};
    }
};

/* An accumulator's layout is that of the next product's left operand. */
template <int Steps>
__device__ __forceinline__ void pack_weights(uint32_t (&p)[Steps][4], const float (&s)[8 * Steps])
{
#pragma unroll
    for (int i = 0; i < 4 * Steps; i++)
        p[i / 4][i % 4] = pack_bf16(s[2 * i], s[2 * i + 1]);
}

/* s += q * k^T by mma, for Count / 4 groups of 8 keys of a page in shared memory, from row `keys` on. */
template <int PanelBytes = KV_PANEL_BYTES, int Steps, int Count>
__device__ __forceinline__ void multiply_keys(float (&s)[Count], const uint32_t (&q)[Steps][4],
                                              const uint8_t *keys)
{
    const int lane = lane_index();
#pragma unroll
    for (int j = 0; j < Steps / 2; j++) {
        const uint8_t *rows = keys + j / 2 * PanelBytes + panel_offset(lane % 8, j % 2 * 64 + lane / 8 * 16);
#pragma unroll
        for (int n = 0; n < Count / 4; n++) {
            uint32_t k[4];
            load_matrices(k, rows + n * 8 * PANEL_ROW_BYTES);
            mma_bf16(&s[4 * n], q[2 * j], k[0], k[1]);
            mma_bf16(&s[4 * n], q[2 * j + 1], k[2], k[3]);
        }
    }
}

/* o += p * v by mma, for 16 Steps values of a page and the 2 Count stored columns from first_column on. */
template <int Count, int Steps>
__device__ __forceinline__ void multiply_values(float (&o)[Count], const uint32_t (&p)[Steps][4],
                                                const uint8_t *values, int first_column)
{
    const int lane = lane_index();
#pragma unroll
    for (int step = 0; step < Steps; step++) {
#pragma unroll
        for (int n = 0; n < Count / 8; n++) {
            const int column = first_column + 16 * n;
            uint32_t v[4];
            load_matrices_transposed(v, values + column / 64 * KV_PANEL_BYTES + step * 16 * PANEL_ROW_BYTES +
                                            panel_offset(lane % 16, column % 64 * 2 + lane / 16 * 16));
            mma_bf16(&o[8 * n], p[step], v[0], v[1]);
            mma_bf16(&o[8 * n + 4], p[step], v[2], v[3]);
        }
    }
}
