/* token_mask: a set of token ids. Id t is bit t % 32 of word t / 32, which is how the sampler reads it. */
#pragma once
#include "base/macros.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

static inline size_t mask_n_words(int32_t vocab_size)
{
    return (size_t)CEIL_DIV(vocab_size, 32);
}

static inline size_t mask_size_bytes(int32_t vocab_size)
{
    return mask_n_words(vocab_size) * sizeof(uint32_t);
}

static inline void mask_set(uint32_t *mask, int32_t id)
{
    mask[(uint32_t)id / 32] |= 1u << (uint32_t)id % 32;
}

static inline void mask_clear(uint32_t *mask, int32_t id)
{
    mask[(uint32_t)id / 32] &= ~(1u << (uint32_t)id % 32);
}

static inline bool mask_has(const uint32_t *mask, int32_t id)
{
    return mask[(uint32_t)id / 32] >> (uint32_t)id % 32 & 1;
}
