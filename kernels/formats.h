/* How values are stored: the types of single elements, and the formats of weights and of the KV cache.
 * A format is a value of its enum and a row of its table. Each device says through supports() which it has. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/macros.h"

enum dtype {
    DTYPE_BF16,
    DTYPE_F16,
    DTYPE_F32,
    DTYPE_FP8 /* e4m3fn */,
    DTYPE_E3M4 /* Only in the KV cache. */
};

static inline size_t dtype_size_bytes(enum dtype type)
{
    return type == DTYPE_FP8 || type == DTYPE_E3M4 ? 1 : type == DTYPE_F32 ? 4 : 2;
}

enum {
    FP8_BLOCK = 128,   /* An FP8 scale covers 1 x 128 activations or 128 x 128 weights. */
    WEIGHT_TILE = 128, /* Weights of every format are padded, packed and fused in tiles of 128 x 128. */
    ROW_ALIGN = 128,   /* The strides of activations and of their scales are multiples of this. */
};

/* In a 4-bit format, each group of consecutive inputs of one output has a scale. Groups divide a tile.
 *
 * INT4   weight = (code - zero) * scale. A group has one 32-bit word: an fp32 scale whose lowest four bits are
 *        replaced by the zero point. That holds fp16 and bf16 scales exactly.
 * NVFP4  weight = e2m1 code * e4m3 scale * the matrix's row_scales.
 * MXFP4  weight = e2m1 code * 2^(scale byte - 127). The byte 0 stands for a scale of 0. */
enum weight_format {
    WEIGHTS_BF16,
    WEIGHTS_F16,
    WEIGHTS_F32,
    WEIGHTS_FP8,
    WEIGHTS_INT4_G128,
    WEIGHTS_INT4_G32,
    WEIGHTS_NVFP4,
    WEIGHTS_MXFP4,
    N_WEIGHT_FORMATS
};

enum { INT4_ZERO_MASK = 0xf }; /* The zero point's bits in the word of a group. */

struct weight_traits {
    const char *name;
    enum dtype element;                /* For 4-bit codes, a type that holds each of them exactly. */
    int32_t bits;                      /* Bits per element. */
    int32_t scale_rows, scale_columns; /* The block that one fp32 scale covers; 0 if there are no scales. */
    int32_t group, group_bytes;        /* 4-bit only: the inputs that share a scale, and that scale's size. */
};

static inline const struct weight_traits *weight_format_traits(enum weight_format format)
{
    static const struct weight_traits rows[N_WEIGHT_FORMATS] = {
        {"bf16", DTYPE_BF16, 16, 0, 0, 0, 0},
        {"fp16", DTYPE_F16, 16, 0, 0, 0, 0},
        {"fp32", DTYPE_F32, 32, 0, 0, 0, 0},
        {"FP8", DTYPE_FP8, 8, FP8_BLOCK, FP8_BLOCK, 0, 0},
        {"int4 in groups of 128", DTYPE_FP8, 4, 0, 0, 128, 4},
        {"int4 in groups of 32", DTYPE_FP8, 4, 0, 0, 32, 4},
        {"NVFP4", DTYPE_FP8, 4, 0, 0, 16, 1},
        {"MXFP4", DTYPE_FP8, 4, 0, 0, 32, 1},
    };
    return &rows[format];
}

static inline bool is_4bit(enum weight_format format)
{
    return weight_format_traits(format)->bits == 4;
}

static inline bool is_int4(enum weight_format format)
{
    return format == WEIGHTS_INT4_G128 || format == WEIGHTS_INT4_G32;
}

/* The format that holds a checkpoint's elements of this type unchanged. */
static inline enum weight_format weight_format_of(enum dtype element)
{
    int format = 0;
    while (weight_format_traits((enum weight_format)format)->element != element)
        format++;
    return (enum weight_format)format;
}

/* The elements of one output of k inputs, with their padding and the scales of their 4-bit groups. */
static inline size_t weight_row_size_bytes(int32_t k, enum weight_format format)
{
    const struct weight_traits *traits = weight_format_traits(format);
    const size_t padded = (size_t)ROUND_UP(k, WEIGHT_TILE);
    const size_t n_groups = traits->group ? padded / (size_t)traits->group : 0;
    return padded * (size_t)traits->bits / 8 + n_groups * (size_t)traits->group_bytes;
}

/* The same for a matrix of n outputs. */
static inline size_t weights_size_bytes(int32_t n, int32_t k, enum weight_format format)
{
    return (size_t)ROUND_UP(n, WEIGHT_TILE) * weight_row_size_bytes(k, format);
}

/* The block scales of such a matrix; 0 for a format without any. */
static inline size_t weight_scales_size_bytes(int32_t n, int32_t k, enum weight_format format)
{
    const struct weight_traits *traits = weight_format_traits(format);
    if (traits->scale_rows == 0)
        return 0;
    return (size_t)(ROUND_UP(n, WEIGHT_TILE) / traits->scale_rows) *
           (size_t)(ROUND_UP(k, WEIGHT_TILE) / traits->scale_columns) * sizeof(float);
}

/* In FP8, each token's key and each token's value of a KV head has a scale of its own, so no scale depends on a
 * later token. The head is rounded to bf16, and its scale is max(largest |x|, FP8_MIN_AMAX) / E3M4_MAX. An element
 * stands for its code times the scale, a product that a device may round to bf16.
 * Codes are e3m4: so fine a scale leaves e4m3's range unused, and one more bit of mantissa halves the error. */
enum kv_format { KV_BF16, KV_FP8, N_KV_FORMATS };

struct kv_traits {
    enum dtype element;
    int32_t scale_bytes; /* The fp32 scale of one key or value of a head; 0 if there is none. */
};

static inline const struct kv_traits *kv_format_traits(enum kv_format format)
{
    static const struct kv_traits rows[N_KV_FORMATS] = {
        {DTYPE_BF16, 0},
        {DTYPE_E3M4, 4},
    };
    return &rows[format];
}

/* One key or one value of a head, with its scale. */
static inline size_t kv_row_size_bytes(enum kv_format format, int32_t head_dim)
{
    const struct kv_traits *traits = kv_format_traits(format);
    return (size_t)head_dim * dtype_size_bytes(traits->element) + (size_t)traits->scale_bytes;
}
