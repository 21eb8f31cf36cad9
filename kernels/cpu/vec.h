/* vec: a register of floats, in AVX2 or AVX-512 if the compiler targets it and in generic vectors otherwise. */
#pragma once
#include "kernels/numeric.h"
#include "kernels/tensors.h"

#if defined(VEC_AVX512)
#include <immintrin.h>
enum { LANES = 16 };
#elif defined(__AVX2__)
#include <immintrin.h>
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif

enum { CACHE_LINE_BYTES = 64 };

/* Instrumented, the unrolled products take minutes to compile. The kernel tests' guards watch them instead.
 */
#define UNSANITIZED __attribute__((no_sanitize("address", "undefined")))
#define VEC_INLINE static inline __attribute__((always_inline)) UNSANITIZED

typedef float vec __attribute__((vector_size(LANES * sizeof(float))));
typedef int32_t vec_int __attribute__((vector_size(sizeof(vec))));
typedef uint32_t vec_bits __attribute__((vector_size(sizeof(vec))));
typedef int8_t vec_int8 __attribute__((vector_size(sizeof(vec))));

VEC_INLINE vec vec_load(const void *src)
{
    vec x;
    memcpy(&x, src, sizeof x);
    return x;
}

VEC_INLINE void vec_store(float *dst, vec x)
{
    memcpy(dst, &x, sizeof x);
}

VEC_INLINE vec vec_all(float x)
{
    return x - (vec){0};
}

VEC_INLINE vec vec_select(vec_int condition, vec yes, vec no)
{
    return (vec)((condition & (vec_int)yes) | (~condition & (vec_int)no));
}

/* vec_widen() reads a byte as the fp16 number with the same fields, which is this many times smaller. */
VEC_INLINE float widen_factor(enum dtype type)
{
    return type == DTYPE_FP8 ? 0x1p8f : type == DTYPE_E3M4 ? 0x1p12f : 1;
}

/* vec_widen_byte() leaves a byte at the top of its lane, which makes it this many times larger. */
#define BYTE_WIDEN_FACTOR 0x1p24f

#if defined(VEC_AVX512) /* Only what 4-bit products need. */

VEC_INLINE vec vec_fma(vec a, vec b, vec c)
{
    return _mm512_fmadd_ps(a, b, c);
}

/* FP8 only. */
VEC_INLINE vec vec_widen(const void *src, enum dtype type __attribute__((unused)))
{
    const __m256i half = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(src)), 7);
    return _mm512_cvtph_ps(half ^
                           (_mm256_add_epi16(half, _mm256_set1_epi16(1 << 7)) & _mm256_set1_epi16(1 << 14)));
}

VEC_INLINE vec_bits vec_load_bytes(const void *src)
{
    return (vec_bits)_mm512_cvtepu8_epi32(_mm_loadu_si128(src));
}

#define vec_repeat(bytes) _mm512_broadcast_i32x4(bytes)
#define vec_shuffle(bytes, indices) _mm512_shuffle_epi8((__m512i)(bytes), (__m512i)(indices))

#elif defined(__AVX2__)

VEC_INLINE vec vec_fma(vec a, vec b, vec c)
{
    return _mm256_fmadd_ps(a, b, c);
}

VEC_INLINE vec vec_widen(const void *src, enum dtype type)
{
    if (type == DTYPE_F32)
        return vec_load(src);
    if (type == DTYPE_F16)
        return _mm256_cvtph_ps(_mm_loadu_si128(src));
    if (type == DTYPE_BF16) { /* A broadcast is only a load, so this takes one arithmetic instruction. */
        const __m256i to_high_halves = _mm256_setr_epi32(0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                                                         0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff);
        return (vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(src)), to_high_halves);
    }
    const __m128i codes = _mm_cvtepi8_epi16(_mm_loadl_epi64(src));
    if (type == DTYPE_E3M4) /* Bits 13 and 14 would repeat the sign. */
        return _mm256_cvtph_ps(_mm_slli_epi16(codes, 6) & _mm_set1_epi16(~(3 << 13)));
    /* Bit 14 now repeats the sign. It must be 0, or 1 for NaN: the one code that carries when incremented. */
    __m128i half = _mm_slli_epi16(codes, 7);
    return _mm256_cvtph_ps(half ^ (_mm_add_epi16(half, _mm_set1_epi16(1 << 7)) & _mm_set1_epi16(1 << 14)));
}

VEC_INLINE vec_bits vec_load_bytes(const void *src)
{
    return (vec_bits)_mm256_cvtepu8_epi32(_mm_loadl_epi64(src));
}

#define vec_repeat(bytes) _mm256_broadcastsi128_si256(bytes)
#define vec_shuffle(bytes, indices) _mm256_shuffle_epi8((__m256i)(bytes), (__m256i)(indices))

#else

VEC_INLINE vec vec_fma(vec a, vec b, vec c)
{
    return a * b + c;
}

VEC_INLINE vec vec_widen(const void *src, enum dtype type)
{
    if (type == DTYPE_F32)
        return vec_load(src);
    if (type == DTYPE_BF16) {
        uint16_t codes __attribute__((vector_size(LANES * sizeof(uint16_t))));
        memcpy(&codes, src, sizeof codes);
        return (vec)(__builtin_convertvector(codes, vec_bits) << 16);
    }
    float x[LANES];
    for (int i = 0; i < LANES; i++)
        x[i] = type == DTYPE_F16   ? f16_to_float(((const uint16_t *)src)[i])
               : type == DTYPE_FP8 ? fp8_to_float(((const uint8_t *)src)[i])
                                   : e3m4_to_float(((const uint8_t *)src)[i]);
    return vec_load(x) / widen_factor(type);
}

VEC_INLINE vec_bits vec_load_bytes(const void *src)
{
    const uint8_t *bytes = src;
    return (vec_bits){bytes[0], bytes[1], bytes[2], bytes[3]};
}

#endif

#ifdef __AVX2__

/* Twice the value of each e2m1 code, which is a whole number. */
VEC_INLINE vec_int8 vec_double_e2m1(vec_int8 codes)
{
    const __m128i values = _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12);
    return (vec_int8)vec_shuffle(vec_repeat(values), codes);
}

/* Signed byte `index` of each lane. The outer bytes need no shuffle, whose ports are the scarcest. */
VEC_INLINE vec vec_widen_byte(vec_int8 bytes, int index)
{
    const int first = index << 24 | 0x808080, step = 4 << 24;
    const __m128i selectors = _mm_setr_epi32(first, first + step, first + 2 * step, first + 3 * step);
    const vec_bits top = index == 0   ? (vec_bits)bytes << 24
                         : index == 3 ? (vec_bits)bytes & 0xff000000
                                      : (vec_bits)vec_shuffle(bytes, vec_repeat(selectors));
    return __builtin_convertvector((vec_int)top, vec);
}

#else

VEC_INLINE vec_int8 vec_double_e2m1(vec_int8 codes)
{
    const vec_int8 index = codes & 7, is_negative = codes > 7;
    const vec_int8 magnitude = index + ((index > 4) & (index - 4)) + ((index == 7) & 2);
    return (magnitude ^ is_negative) - is_negative;
}

VEC_INLINE vec vec_widen_byte(vec_int8 bytes, int index)
{
    return __builtin_convertvector((vec_int)((vec_bits)bytes << (24 - 8 * index) & 0xff000000), vec);
}

#endif

/* e^x = 2^n e^r with |r| <= ln(2) / 2, to two units in the last place. Keeps NaN; gives no subnormals. */
VEC_INLINE vec vec_exp(vec x)
{
    const float log2e = 1.44269504f, ln2_high = 0.693359375f, ln2_low = -2.12194440e-4f;
    const float rounder = 0x1.8p23f + 127; /* Adding it leaves n + 127 in the low bits. */
    vec biased = vec_fma(x, vec_all(log2e), vec_all(rounder)), n = biased - rounder;
    vec r = vec_fma(n, vec_all(-ln2_low), vec_fma(n, vec_all(-ln2_high), x));

    static const float taylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    vec series = vec_all(taylor[0]);
    for (size_t i = 1; i < ARRAY_LEN(taylor); i++)
        series = vec_fma(series, r, vec_all(taylor[i]));

    vec result = vec_select(x < -86.0f, vec_all(0), series * (vec)((vec_bits)biased << 23));
    return vec_select(x > 88.3f, vec_all(__builtin_inff()), result);
}
