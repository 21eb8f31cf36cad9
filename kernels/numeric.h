/* Scalar conversions between fp32 and the narrow float types, for C, C++ and CUDA device code.
 * Narrowing rounds to nearest, ties to even, and keeps NaN if the type has one. */
#pragma once
#include <stdint.h>
#include <string.h>

#include "base/macros.h"

#ifdef __CUDACC__
#define SCALAR_INLINE static inline __host__ __device__
#else
#define SCALAR_INLINE static inline
#endif

#define FP8_MAX 448.0f
#define E3M4_MAX 31.0f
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

/* These two take a finite magnitude from and to a format with so many bits of mantissa and this bias. */

SCALAR_INLINE uint32_t widen_magnitude(uint32_t code, int n_bits, uint32_t bias)
{
    const float subnormal = float_from_bits((128 - bias - n_bits) << 23);
    return code < 1u << n_bits ? float_to_bits((float)code * subnormal)
                               : (code << (23 - n_bits)) + ((127 - bias) << 23);
}

SCALAR_INLINE uint32_t narrow_magnitude(uint32_t bits, int n_bits, uint32_t bias)
{
    const uint32_t rounder = (151 - bias - n_bits) << 23; /* Floats near it are a subnormal apart. */
    return bits < (128 - bias) << 23
               ? float_to_bits(float_from_bits(bits) + float_from_bits(rounder)) - rounder
               : shift_right_to_even(bits - ((127 - bias) << 23), 23 - n_bits);
}

SCALAR_INLINE float f16_to_float(uint16_t code)
{
    uint32_t magnitude = code & 0x7fffu;
    uint32_t bits = magnitude < 0x7c00 ? widen_magnitude(magnitude, 10, 15) : magnitude << 13 | 0x7f800000;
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
    return (uint16_t)(sign | narrow_magnitude(magnitude, 10, 15));
}

/* FP8 is e4m3fn: no infinity, and NaN is 0x7f or 0xff. */
SCALAR_INLINE float fp8_to_float(uint8_t code)
{
    uint32_t magnitude = code & 0x7fu;
    uint32_t bits = magnitude < 0x7f ? widen_magnitude(magnitude, 3, 7) : 0x7fc00000;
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
    return (uint8_t)(sign | narrow_magnitude(magnitude, 3, 7));
}

/* e3m4 has a bias of 3, and every code is finite. */
SCALAR_INLINE float e3m4_to_float(uint8_t code)
{
    return float_from_bits(widen_magnitude(code & 0x7fu, 4, 3) | (code & 0x80u) << 24);
}

/* Saturates at E3M4_MAX, infinity and NaN included. */
SCALAR_INLINE uint8_t e3m4_from_float(float value)
{
    uint32_t sign = float_to_bits(value) >> 24 & 0x80, magnitude = float_to_bits(value) & 0x7fffffff;
    return (uint8_t)(sign | narrow_magnitude(MIN(magnitude, float_to_bits(E3M4_MAX)), 4, 3));
}
