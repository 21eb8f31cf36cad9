/* block_pattern: which blocks of channels, or which pairs of blocks of positions, take part in an operation.
 * The host fills a table with one of the first two functions, and a device reads its copy with the rest. */
#pragma once
#include <errno.h>
#include <stdbool.h>

#include "base/error.h"
#include "base/macros.h"
#include "kernels/numeric.h"

struct block_pattern {
    const uint8_t *live; /* [n_blocks], or [row block][column block]. NULL is dense. */
    int32_t n_blocks;    /* Later blocks are dead. */
    int32_t block_size;  /* 0 counts as 1. */
};

/* Block numbers outside the table are ignored. */
static inline void pattern_from_blocks(uint8_t *live, int32_t n_blocks, const int32_t *blocks, int32_t count)
{
    memset(live, 0, (size_t)n_blocks);
    for (int32_t i = 0; i < count; i++)
        if (blocks[i] >= 0 && blocks[i] < n_blocks)
            live[blocks[i]] = 1;
}

/* Each pair is a row block and a column block. Rows outside the table are ignored. */
static inline int pattern_from_pairs(uint8_t *live, int32_t n_blocks, const int32_t (*pairs)[2],
                                     int32_t count, struct error *err)
{
    memset(live, 0, (size_t)n_blocks * (size_t)n_blocks);
    for (int32_t i = 0; i < count; i++) {
        const int32_t row = pairs[i][0], column = pairs[i][1];
        if (column < 0 || column > row)
            return error_set(err, EINVAL, "block %d cannot see block %d, which is not in its past", row,
                             column);
        if (row < n_blocks)
            live[(size_t)row * (size_t)n_blocks + (size_t)column] = 1;
    }
    return 0;
}

SCALAR_INLINE int32_t pattern_block(struct block_pattern pattern, int32_t index)
{
    return index / MAX(pattern.block_size, 1);
}

/* Whether any of the channels from `first` to `last` is live. */
SCALAR_INLINE bool pattern_has_channels(struct block_pattern pattern, int32_t first, int32_t last)
{
    if (!pattern.live)
        return true;
    const int32_t end = MIN(pattern_block(pattern, last) + 1, pattern.n_blocks);
    for (int32_t block = pattern_block(pattern, first); block < end; block++)
        if (pattern.live[block])
            return true;
    return false;
}

/* Whether the pattern lets a position see any of those from `first` to `last`. */
SCALAR_INLINE bool pattern_has_keys(struct block_pattern pattern, int32_t position, int32_t first,
                                    int32_t last)
{
    if (!pattern.live)
        return true;
    const int32_t row = pattern_block(pattern, position);
    if (row >= pattern.n_blocks)
        return false;
    pattern.live += (size_t)row * (size_t)pattern.n_blocks;
    return pattern_has_channels(pattern, first, last);
}
