/* Random draws as pure functions of a counter, so that they depend on no batch, thread or device. */
#pragma once
#include <math.h>
#include <stdint.h>

#include "kernels/numeric.h"

/* Every draw_gumbel() lies between these. */
#define GUMBEL_MIN (-2.82f)
#define GUMBEL_MAX 43.7f

/* Output number `counter` of the SplitMix64 generator that starts from `key`. */
SCALAR_INLINE uint64_t draw_bits(uint64_t key, uint64_t counter)
{
    uint64_t x = key + (counter + 1) * 0x9e3779b97f4a7c15u;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}

/* The key of one sampled row. The seed is hashed first, so that no two seeds give shifted streams. */
SCALAR_INLINE uint64_t draw_key(uint64_t seed, int32_t position)
{
    return draw_bits(draw_bits(seed, 0), (uint32_t)position);
}

/* Uniform in (0, 1), and resolved down to 2^-63. */
SCALAR_INLINE float draw_tail(uint64_t key, int32_t token)
{
    float tail = (float)(int64_t)(draw_bits(key, (uint32_t)token) >> 1 | 1) * 0x1p-63f;
    return tail < 1 ? tail : 0x1.fffffep-1f;
}

/* Standard Gumbel noise: the argmax of logit / temperature + noise is a draw from the softmax.
 * An unlikely token wins only through a tiny tail. The textbook -log(-log(u)) has none below 2^-24, which
 * is too coarse for a vocabulary of 2^17 tokens. */
SCALAR_INLINE float draw_gumbel(uint64_t key, int32_t token)
{
    return -logf(-log1pf(-draw_tail(key, token)));
}

/* At least draw_gumbel(), without a logarithm: it rules out nearly every token. */
SCALAR_INLINE float draw_gumbel_bound(uint64_t key, int32_t token)
{
    const float above_ln2 = 0.6932f;
    return above_ln2 * (float)(127 - (int32_t)(float_to_bits(draw_tail(key, token)) >> 23));
}

/* Value i of fill_random(), in bf16: the sum of four uniform draws, bit for bit the same on every device. */
SCALAR_INLINE uint16_t draw_weight(uint64_t seed, int64_t i, float deviation)
{
    uint64_t bits = draw_bits(draw_bits(seed, 0), (uint64_t)i);
    int32_t sum = (int32_t)((bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48));
    const float sqrt3 = 1.7320508f; /* The sum's deviation is 2^16 / sqrt(3). */
    return bf16_from_float((float)(sum - 2 * 0xffff) * (sqrt3 * 0x1p-16f) * deviation);
}
