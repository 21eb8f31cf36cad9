/* Products with 4-bit weights. Codes become signed bytes, a register at a time, and each byte then becomes a float
 * exactly. Even one row is bound by that arithmetic, so this loop alone also has an AVX-512 form. Lanes never mix,
 * which gives it the bits of the AVX2 form. */
#include "kernels/cpu/loops.h"
#include "kernels/cpu/vec.h"

enum { MAX_ROWS = 4, MAX_VECS = 4 };

/* The vectors of columns that several rows take at once. AVX-512 has twice the registers. */
enum { SHARED_VECS = LANES == 16 ? 4 : 2 };

/* The scales of one group for a vector of outputs, less the factors that unpacking leaves in the codes. */
VEC_INLINE vec group_scales(const char *scales, enum weight_format format, bool is_integer)
{
    if (is_integer)
        return (vec)((vec_bits)vec_load(scales) & ~(uint32_t)INT4_ZERO_MASK) * (1 / BYTE_WIDEN_FACTOR);
    if (format == WEIGHTS_NVFP4)
        return vec_widen(scales, DTYPE_FP8) * (widen_factor(DTYPE_FP8) / 2 / BYTE_WIDEN_FACTOR);
    return (vec)(vec_load_bytes(scales) << 23) * (0.5f / BYTE_WIDEN_FACTOR);
}

/* sums += a * words, for WORD_CODES inputs. An integer's zero point is in each byte of its lane of `zeros`. */
VEC_INLINE void add_words(vec sums[][MAX_VECS], const float *a, const char *words, const vec_int8 *zeros,
                          bool is_integer, int n_rows, int n_vecs)
{
    vec_int8 values[MAX_VECS][2]; /* Of the even inputs, and of the odd ones. */
#pragma GCC unroll 4
    for (int v = 0; v < n_vecs; v++) {
#pragma GCC unroll 2
        for (int half = 0; half < 2; half++) {
            const vec_int8 codes =
                (vec_int8)((vec_bits)vec_load(words + v * sizeof(vec)) >> 4 * half & 0x0f0f0f0f);
            values[v][half] = is_integer ? codes - zeros[v] : vec_double_e2m1(codes);
        }
    }
#pragma GCC unroll 8
    for (int i = 0; i < WORD_CODES; i++) {
#pragma GCC unroll 4
        for (int v = 0; v < n_vecs; v++) {
            const vec weights = vec_widen_byte(values[v][i % 2], i / 2);
#pragma GCC unroll 4
            for (int r = 0; r < n_rows; r++)
                sums[r][v] = vec_fma(vec_all(a[r * MAX_DEPTH + i]), weights, sums[r][v]);
        }
    }
}

/* Rows [row, row + n_rows), n_vecs vectors of columns at a time. The last three parameters are constants. */
VEC_INLINE void multiply_4bit_rows(const struct product_4bit *p, int row, bool is_integer, int n_rows,
                                   int n_vecs)
{
    const int group = weight_format_traits(p->format)->group;
    const size_t scale_bytes = is_integer ? sizeof(uint32_t) : 1, words_bytes = STRIP * sizeof(uint32_t);
    const char *scales = p->panel + PANEL_CODE_BYTES;
    /* Each line that is read has its twin in the next panel fetched. */
    const uintptr_t ahead = PANEL_CODE_BYTES + MAX_DEPTH / group * STRIP * scale_bytes;

    for (int input = 0; input < MAX_DEPTH; input += group, scales += STRIP * scale_bytes) {
        for (size_t offset = 0; offset < STRIP * scale_bytes; offset += CACHE_LINE_BYTES)
            __builtin_prefetch((const void *)((uintptr_t)scales + ahead + offset), 0, 2);
        for (int column = 0; column < STRIP; column += n_vecs * LANES) {
            vec sums[MAX_ROWS][MAX_VECS] = {0};
            vec_int8 zeros[MAX_VECS] = {0};
#pragma GCC unroll 4
            for (int v = 0; is_integer && v < n_vecs; v++) {
                const vec_bits words = (vec_bits)vec_load(scales + (column + v * LANES) * scale_bytes);
                zeros[v] = (vec_int8)((words & (uint32_t)INT4_ZERO_MASK) * 0x01010101);
            }
            const char *words = p->panel + input / WORD_CODES * words_bytes + column * sizeof(uint32_t);
            for (int k = input; k < input + group; k += WORD_CODES, words += words_bytes) {
                for (size_t offset = 0; offset < n_vecs * sizeof(vec); offset += CACHE_LINE_BYTES)
                    __builtin_prefetch((const void *)((uintptr_t)words + ahead + offset), 0, 2);
                add_words(sums, &p->a[row][k], words, zeros, is_integer, n_rows, n_vecs);
            }
#pragma GCC unroll 4
            for (int v = 0; v < n_vecs; v++) {
                const int output = column + v * LANES;
                const vec scale = group_scales(scales + output * scale_bytes, p->format, is_integer);
#pragma GCC unroll 4
                for (int r = 0; r < n_rows; r++) {
                    float *out = &p->out[row + r][output];
                    vec_store(out, vec_fma(sums[r][v], scale, vec_load(out)));
                }
            }
        }
    }
}

VEC_INLINE void multiply_4bit_as(const struct product_4bit *p, bool is_integer)
{
    int row = 0;
    for (; row + MAX_ROWS <= p->n_rows; row += MAX_ROWS)
        multiply_4bit_rows(p, row, is_integer, MAX_ROWS, SHARED_VECS);
    if (p->n_rows - row == 1)
        multiply_4bit_rows(p, row, is_integer, 1, MAX_VECS);
    else if (p->n_rows - row == 2)
        multiply_4bit_rows(p, row, is_integer, 2, SHARED_VECS);
    else if (p->n_rows - row == 3)
        multiply_4bit_rows(p, row, is_integer, 3, SHARED_VECS);
}

UNSANITIZED void MULTIPLY_4BIT(const struct product_4bit *p)
{
    if (is_int4(p->format))
        multiply_4bit_as(p, true);
    else
        multiply_4bit_as(p, false);
}
