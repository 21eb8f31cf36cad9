/* Reductions across lanes, and conversions of short vectors. */
#pragma once
#include <math.h>

#include "kernels/cuda/hw/convert.cuh"
#include "kernels/tensors.h"

constexpr unsigned ALL_LANES = 0xffffffff;
constexpr float LOG2_E = 1.4426950408889634F;

__device__ __forceinline__ int lane_index()
{
    return int(threadIdx.x % 32);
}

/* Through a shuffle, which tells the compiler that all lanes agree. Call it with the whole warp. */
__device__ __forceinline__ int warp_index()
{
    return __shfl_sync(ALL_LANES, int(threadIdx.x / 32), 0);
}

/* Over each Count lanes that lie Stride apart. Every lane gets the result. */
template <int Count, int Stride = 1>
__device__ __forceinline__ float lanes_max(float x)
{
#pragma unroll
    for (int step = Stride; step < Count * Stride; step *= 2)
        x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, step));
    return x;
}

template <int Count, int Stride = 1>
__device__ __forceinline__ float lanes_sum(float x)
{
#pragma unroll
    for (int step = Stride; step < Count * Stride; step *= 2)
        x += __shfl_xor_sync(ALL_LANES, x, step);
    return x;
}

/* Over the whole block, with one barrier. A second call needs other `of_warps`, as a warp may still read these. */
__device__ __forceinline__ float block_sum(float x, float (&of_warps)[32])
{
    const int lane = lane_index();
    x = lanes_sum<32>(x);
    if (lane == 0)
        of_warps[threadIdx.x / 32] = x;
    __syncthreads();
    return lanes_sum<32>(lane < int(blockDim.x / 32) ? of_warps[lane] : 0);
}

/* 1 / sqrt(mean + eps), from the sum of n squares. */
__device__ __forceinline__ float inverse_rms(float squares, int n, float eps)
{
    return rsqrtf(__fdividef(squares, float(n)) + eps);
}

/* Transposes the 4 x 4 words of each four lanes, as kv_column() does. The whole warp calls it. */
__device__ __forceinline__ uint4 transpose_quad(uint4 v)
{
    const auto trade = [](uint32_t &low, uint32_t &high, int step) {
        const bool upper = lane_index() & step;
        const uint32_t received = __shfl_xor_sync(ALL_LANES, upper ? low : high, step);
        low = upper ? received : low;
        high = upper ? high : received;
    };
    trade(v.x, v.y, 1);
    trade(v.z, v.w, 1);
    trade(v.x, v.z, 2);
    trade(v.y, v.w, 2);
    return v;
}

__device__ __forceinline__ float2 unpack_bf16(uint32_t pair)
{
    return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000));
}

__device__ __forceinline__ void unpack_bf16(float (&x)[8], uint4 vector)
{
    const uint32_t pairs[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const float2 pair = unpack_bf16(pairs[i]);
        x[2 * i] = pair.x;
        x[2 * i + 1] = pair.y;
    }
}

__device__ __forceinline__ float sum_of_squares(uint4 bf16_vector)
{
    float x[8], squares = 0;
    unpack_bf16(x, bf16_vector);
#pragma unroll
    for (const float value : x)
        squares = fmaf(value, value, squares);
    return squares;
}

__device__ __forceinline__ uint4 pack_bf16(const float (&x)[8])
{
    return make_uint4(pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]), pack_bf16(x[4], x[5]),
                      pack_bf16(x[6], x[7]));
}

__device__ __forceinline__ void load_floats(float (&x)[8], const float *source)
{
    const float4 a = reinterpret_cast<const float4 *>(source)[0],
                 b = reinterpret_cast<const float4 *>(source)[1];
    x[0] = a.x, x[1] = a.y, x[2] = a.z, x[3] = a.w, x[4] = b.x, x[5] = b.y, x[6] = b.z, x[7] = b.w;
}

__device__ __forceinline__ void store_floats(float *destination, const float (&x)[8])
{
    reinterpret_cast<float4 *>(destination)[0] = make_float4(x[0], x[1], x[2], x[3]);
    reinterpret_cast<float4 *>(destination)[1] = make_float4(x[4], x[5], x[6], x[7]);
}

__device__ __forceinline__ float fast_sigmoid(float x)
{
    return fast_reciprocal(1 + fast_exp2(-LOG2_E * x));
}

/* Multiplies x by the sigmoids of 8 gates in bf16. */
__device__ __forceinline__ void apply_gates(float (&x)[8], uint4 gates)
{
    float logits[8];
    unpack_bf16(logits, gates);
#pragma unroll
    for (int i = 0; i < 8; i++)
        x[i] *= fast_sigmoid(logits[i]);
}

/* Two bytes of a word as the pair of bf16 with the same fields. That is exact, but 2^120 times too small for e4m3 and
 * 2^124 times for e3m4. It needs none of the conversions that came with sm_89, and no code gives NaN. */
template <dtype Type>
__device__ __forceinline__ uint32_t fp8_fields_as_bf16(uint32_t word, int first_byte, int second_byte)
{
    constexpr int SHIFT = Type == DTYPE_FP8 ? 4 : 3;
    constexpr uint32_t FIELDS = 0x80008000 | 0x007f007f << SHIFT;
    return select_bytes(word, 0x8080 + first_byte * 0x11 + second_byte * 0x1100) << SHIFT & FIELDS;
}

/* The scaling of one FP8 group, from its largest magnitude. */
struct fp8_group {
    float scale, inverse;

    __device__ explicit fp8_group(float largest)
        : scale(fmaxf(largest, 1e-4F) / 448.0F), inverse(448.0F / fmaxf(largest, 1e-4F))
    {
    }

    __device__ uint16_t pack(float a, float b) const
    {
        return pack_fp8(a * inverse, b * inverse);
    }

    __device__ uint32_t pack(float a, float b, float c, float d) const
    {
        return pack(a, b) | uint32_t(pack(c, d)) << 16;
    }

    __device__ uint2 pack(const float (&x)[8]) const
    {
        return make_uint2(pack(x[0], x[1], x[2], x[3]), pack(x[4], x[5], x[6], x[7]));
    }
};

template <typename T>
__device__ __forceinline__ T *element_at(const activations &rows, int row, int column)
{
    return static_cast<T *>(rows.data) + int64_t(row) * rows.stride + column;
}

__device__ __forceinline__ float &scale_at(const activations &rows, int row, int column)
{
    return rows.scales[int64_t(column / FP8_BLOCK) * rows.scale_stride + row];
}

/* The whole warp calls it, each 16 lanes with one group of 128 columns. Only `valid` lanes count. */
__device__ __forceinline__ fp8_group fp8_group_of(const float (&x)[8], bool valid)
{
    float largest = 0;
#pragma unroll
    for (const float value : x)
        largest = fmaxf(largest, fabsf(value));
    return fp8_group(lanes_max<16>(valid ? largest : 0));
}

__device__ __forceinline__ void store_fp8(const activations &out, int row, int column, uint2 codes,
                                          fp8_group group)
{
    *reinterpret_cast<uint2 *>(element_at<uint8_t>(out, row, column)) = codes;
    if (column % FP8_BLOCK == 0)
        scale_at(out, row, column) = group.scale;
}

/* Stores 8 values in bf16 or FP8. The whole warp calls it, each 16 lanes with one group of 128 columns.
 * A lane that is not `valid` stores nothing and does not count towards the scale. */
__device__ __forceinline__ void store_activations(const activations &out, int row, int column,
                                                  const float (&x)[8], bool valid)
{
    if (out.type != DTYPE_FP8) {
        if (valid)
            *reinterpret_cast<uint4 *>(element_at<uint16_t>(out, row, column)) = pack_bf16(x);
        return;
    }
    const fp8_group group = fp8_group_of(x, valid);
    if (valid)
        store_fp8(out, row, column, group.pack(x), group);
}
