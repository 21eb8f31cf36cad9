/* Scalar conversions between fp32 and the narrow float types, for C, C++ and CUDA device code.
 * Narrowing rounds to nearest, ties to even, and keeps NaN. */
#pragma once
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define SCALAR_INLINE static inline __host__ __device__
#else
#define SCALAR_INLINE static inline
#endif

#define FP8_MAX 448.0f
#define FP8_MIN_AMAX 1e-4f /* A group's scale is max(largest |x|, FP8_MIN_AMAX) / FP8_MAX. */

SCALAR_INLINE uint32_t float_to_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

SCALAR_INLINE float float_from_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* bits / 2^shift, rounded to nearest even. */
SCALAR_INLINE uint32_t shift_right_to_even(uint32_t bits, int shift)
{
    return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

SCALAR_INLINE float bf16_to_float(uint16_t code)
{
    return float_from_bits((uint32_t)code << 16);
}

SCALAR_INLINE uint16_t bf16_from_float(float value)
{
    uint32_t bits = float_to_bits(value);
    return (uint16_t)((bits & 0x7fffffff) > 0x7f800000 ? 0x7fff : shift_right_to_even(bits, 16));
}

SCALAR_INLINE float f16_to_float(uint16_t code)
{
    uint32_t magnitude = code & 0x7fffu;
    uint32_t bits = magnitude < 0x400    ? float_to_bits((float)magnitude * 0x1p-24f)
                    : magnitude < 0x7c00 ? (magnitude << 13) + ((127u - 15) << 23)
                                         : magnitude << 13 | 0x7f800000;
    return float_from_bits(bits | (code & 0x8000u) << 16);
}

/* Overflows to infinity. */
SCALAR_INLINE uint16_t f16_from_float(float value)
{
    uint32_t sign = float_to_bits(value) >> 16 & 0x8000, magnitude = float_to_bits(value) & 0x7fffffff;
    if (magnitude > 0x7f800000)
        return 0x7fff;
    if (magnitude >= float_to_bits(0x1p16f))
        return (uint16_t)(sign | 0x7c00);
    if (magnitude < float_to_bits(0x1p-14f)) /* Floats near 0.5 are a subnormal apart, so the sum rounds. */
        return (uint16_t)(sign | (float_to_bits(float_from_bits(magnitude) + 0.5f) - float_to_bits(0.5f)));
    return (uint16_t)(sign | shift_right_to_even(magnitude - ((127u - 15) << 23), 13));
}

/* FP8 is e4m3fn: no infinity, and NaN is 0x7f or 0xff. */
SCALAR_INLINE float fp8_to_float(uint8_t code)
{
    uint32_t magnitude = code & 0x7fu;
    uint32_t bits = magnitude < 8      ? float_to_bits((float)magnitude * 0x1p-9f)
                    : magnitude < 0x7f ? (magnitude << 20) + ((127u - 7) << 23)
                                       : 0x7fc00000;
    return float_from_bits(bits | (code & 0x80u) << 24);
}

/* Saturates at FP8_MAX, infinity included. */
SCALAR_INLINE uint8_t fp8_from_float(float value)
{
    uint32_t sign = float_to_bits(value) >> 24 & 0x80, magnitude = float_to_bits(value) & 0x7fffffff;
    if (magnitude > 0x7f800000)
        return 0x7f;
    if (magnitude >= float_to_bits(FP8_MAX))
        return (uint8_t)(sign | 0x7e);
    if (magnitude < float_to_bits(0x1p-6f)) /* Floats near 2^14 are a subnormal apart, so the sum rounds. */
        return (uint8_t)(sign |
                         (float_to_bits(float_from_bits(magnitude) + 0x1p14f) - float_to_bits(0x1p14f)));
    return (uint8_t)(sign | shift_right_to_even(magnitude - ((127u - 7) << 23), 20));
}
