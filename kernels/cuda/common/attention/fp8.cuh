/* FP8 pages as operands of mma in bf16, on any GPU.
 * A widened code is 2^124 times too small. A stored scale makes up for 2^62 of that. The other 2^62 goes into the
 * queries before the first product, and into the outputs after the second, so every sum stays well within fp32's range. */
#pragma once
#include "kernels/cuda/common/attention/fragments.cuh"

constexpr float FP8_BOOST = 0x1p62F;

/* A word's even bytes, or its odd ones, as a pair. */
__device__ __forceinline__ uint32_t widen_codes(uint32_t word, bool odd)
{
    return fp8_fields_as_bf16<DTYPE_E3M4>(word, odd, odd + 2);
}

/* The values that those two codes stand for. They are rounded here, so that all kernels agree on their sums. */
__device__ __forceinline__ float2 dequantise(uint32_t word, bool odd, float stored_scale)
{
    const float2 pair = unpack_bf16(widen_codes(word, odd));
    return make_float2(__fmul_rn(pair.x * FP8_BOOST, stored_scale),
                       __fmul_rn(pair.y * FP8_BOOST, stored_scale));
}

/* The stored scales of K or of V, by token. */
__device__ __forceinline__ const float *fp8_scales(const uint8_t *half, int head_dim)
{
    return reinterpret_cast<const float *>(half + fp8_scale_offset(0, head_dim));
}

/* Two neighbouring elements of a token, from K or from V. */
template <int D, kv_format Format>
__device__ __forceinline__ float2 load_cached_pair(const uint8_t *half, int token, int element)
{
    if constexpr (Format == KV_FP8)
        return dequantise(*reinterpret_cast<const uint32_t *>(half + fp8_word_offset(token, element & ~3)),
                          element & 2, fp8_scales(half, D)[token]);
    else
        return unpack_bf16(*reinterpret_cast<const uint32_t *>(half + kv_offset(token, element)));
}

constexpr float E3M4_AS_F16 = 0x1p-12F; /* From an e3m4 number to the fp16 number with the same fields. */

/* The codes of a and b times `factor`, which includes E3M4_AS_F16, in a word's odd bytes. They are e3m4_from_float()'s
 * but for the sign of zero, in half the instructions: a sum with 1.5 * 2^19 times a number's binade keeps four bits. */
__device__ __forceinline__ uint32_t narrow_pair(float a, float b, float factor)
{
    const auto rounded = [](float x) {
        const float binade = fmaxf(float_from_bits(float_to_bits(x) & 0x7f800000), 0x1p-14F);
        return fmaf(binade, -0x1.8p19F, fmaf(binade, 0x1.8p19F, x));
    };
    const uint32_t pair = pack_f16(rounded(__fmul_rn(a, factor)), rounded(__fmul_rn(b, factor)));
    return (pair & 0x80008000) | (pair << 2 & 0x7f007f00);
}

/* Quantises a token's key or value into K or V. The whole warp calls it, and neighbouring lanes share a row: each has
 * Count vectors of bf16, which start at `elements`. */
template <int D, int Count>
__device__ __forceinline__ void store_fp8_row(uint8_t *half, int token, const uint4 (&vectors)[Count],
                                              const int (&elements)[Count], bool valid)
{
    constexpr int LANES = D / (8 * Count);
    float x[Count][8], largest = FP8_MIN_AMAX;
#pragma unroll
    for (int j = 0; j < Count; j++) {
        unpack_bf16(x[j], vectors[j]);
#pragma unroll
        for (const float value : x[j])
            largest = fmaxf(largest, fabsf(value));
    }
    largest = lanes_max<LANES>(largest);
    if (!valid)
        return;
    const float factor = E3M4_MAX / largest * E3M4_AS_F16;
#pragma unroll
    for (int i = 0; i < 8 * Count; i += 4) {
        const float *four = &x[i / 8][i % 8];
        *reinterpret_cast<uint32_t *>(half + fp8_word_offset(token, elements[i / 8] + i % 8)) =
            narrow_pair(four[0], four[1], factor) >> 8 | narrow_pair(four[2], four[3], factor);
    }
    if (lane_index() % LANES == 0)
        *reinterpret_cast<float *>(half + fp8_scale_offset(token, D)) = largest / E3M4_MAX * FP8_BOOST;
}

/* Once, before multiply_fp8_keys(). */
template <int Steps>
__device__ __forceinline__ void boost_queries(uint32_t (&q)[Steps][4])
{
#pragma unroll
    for (int i = 0; i < 4 * Steps; i++) {
        const float2 pair = unpack_bf16(q[i / 4][i % 4]);
        q[i / 4][i % 4] = pack_bf16(pair.x * FP8_BOOST, pair.y * FP8_BOOST);
    }
}

/* Multiplies each of 2 Count columns by its token's scale: K's into the logits, or V's into the weights. */
template <int Halves = 2, int Count>
__device__ __forceinline__ void apply_token_scales(float (&s)[Count], const float *scales)
{
#pragma unroll
    for (int n = 0; n < Count / 4; n++) {
        const float2 pair = *reinterpret_cast<const float2 *>(scales + 8 * n + lane_index() % 4 * 2);
#pragma unroll
        for (int half = 0; half < Halves; half++)
            s[4 * n + 2 * half] *= pair.x, s[4 * n + 2 * half + 1] *= pair.y;
    }
}

/* As multiply_keys(), before the scales. `codes` may be moved on by whole strips, and by rows in eights. */
template <int Steps, int Count>
__device__ __forceinline__ void multiply_fp8_keys(float (&s)[Count], const uint32_t (&q)[Steps][4],
                                                  const uint8_t *codes)
{
    const uint8_t *rows = codes + fp8_chunk_offset(lane_index() % 8, lane_index() / 8 * 16);
#pragma unroll
    for (int j = 0; j < Steps / 4; j++) {
#pragma unroll
        for (int n = 0; n < Count / 4; n++) {
            uint32_t k[4];
            load_matrices(k, rows + fp8_chunk_offset(8 * n, 64 * j));
#pragma unroll
            for (int i = 0; i < 4; i++)
                mma_bf16(&s[4 * n], q[4 * j + i], widen_codes(k[i], false), widen_codes(k[i], true));
        }
    }
}

/* From softmax weights and V's scales to the left operand of the second product. Tokens past `last` may have NaN
 * for a scale. */
template <int Halves = 2, int Steps>
__device__ __forceinline__ void pack_scaled_weights(uint32_t (&p)[Steps][4], float (&s)[8 * Steps],
                                                    const float *scales, int last)
{
    apply_token_scales<Halves>(s, scales);
    if (last < 16 * Steps - 1) {
        mask_row<0, 8 * Steps>(s, 0, last, 0);
        mask_row<0, 8 * Steps>(s, 1, last, 0);
    }
    pack_weights(p, s);
}

/* The same for a whole page, whose V has D columns. */
template <int D, int Halves = 2>
__device__ __forceinline__ void pack_fp8_weights(uint32_t (&p)[4][4], float (&s)[32], const uint8_t *values,
                                                 int last)
{
    pack_scaled_weights<Halves>(p, s, fp8_scales(values, D), last);
}

/* As multiply_values(), but the sums are FP8_BOOST times too small. */
template <int Count>
__device__ __forceinline__ void multiply_fp8_values(float (&o)[Count], const uint32_t (&p)[4][4],
                                                    const uint8_t *values, int first_column)
{
#pragma unroll
    for (int step = 0; step < 4; step += 2) {
#pragma unroll
        for (int n = 0; n < Count / 8; n++) {
            uint32_t v[4];
            load_matrices_transposed(v, values + step * 16 * FP8_STRIP_ROW_BYTES +
                                            fp8_chunk_offset(lane_index(), first_column + 16 * n));
#pragma unroll
            for (int i = 0; i < 4; i++)
                mma_bf16(&o[8 * n + i % 2 * 4], p[step + i / 2], widen_codes(v[i & 2], i % 2),
                         widen_codes(v[(i & 2) + 1], i % 2));
        }
    }
}
