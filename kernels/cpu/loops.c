#include "kernels/cpu/loops.h"

#include <math.h>

#include "kernels/cpu/vec.h"

/* Six rows by two vectors of sums, two vectors of b and one of a leave one of 16 registers spare. */
enum { MAX_ROWS = 6, MAX_VECS = 8 };

/* Rows [row, row + n_rows) of a product, n_vecs vectors of columns at a time.
 * The last three parameters are constants, so the small loops unroll and the sums stay in registers. */
VEC_INLINE void multiply_rows(const struct product *p, int row, enum dtype type, int n_rows, int n_vecs)
{
    const size_t vec_bytes = LANES * dtype_size_bytes(type), row_bytes = STRIP * dtype_size_bytes(type);
    const int depth = p->depth;
    float(*a)[MAX_DEPTH] = p->a + row;
    /* What follows b is nearly always the next b. Fetching it at this pace keeps the memory bus busy. */
    uintptr_t ahead = (uintptr_t)p->b + depth * row_bytes;

    for (int first = 0; first < STRIP / LANES; first += n_vecs) {
        vec sums[MAX_ROWS][MAX_VECS] = {0};
        const char *b = (const char *)p->b + first * vec_bytes;
#pragma GCC unroll 2
        for (int k = 0; k < depth; k++, b += row_bytes, ahead += n_vecs * vec_bytes) {
            for (size_t offset = 0; offset < n_vecs * vec_bytes; offset += CACHE_LINE_BYTES)
                __builtin_prefetch((const void *)(ahead + offset), 0, 2);
#pragma GCC unroll 8
            for (int r = 0; r < n_rows; r++)
#pragma GCC unroll 8
                for (int v = 0; v < n_vecs; v++)
                    sums[r][v] = vec_fma(vec_all(a[r][k]), vec_widen(b + v * vec_bytes, type), sums[r][v]);
        }
        const vec scale = vec_all(p->scale * widen_factor(p->b_type));
        float *out = &p->out[row][p->column + first * LANES];
#pragma GCC unroll 8
        for (int r = 0; r < n_rows; r++, out += MAX_DEPTH)
#pragma GCC unroll 8
            for (int v = 0; v < n_vecs; v++)
                vec_store(out + v * LANES, vec_fma(sums[r][v], scale, vec_load(out + v * LANES)));
    }
}

/* Fewer rows take more columns, since it takes eight independent sums to hide their latency. */
VEC_INLINE void multiply_as(const struct product *p, enum dtype type)
{
    int row = 0;
    for (; row + MAX_ROWS <= p->n_rows; row += MAX_ROWS)
        multiply_rows(p, row, type, MAX_ROWS, 2);
    switch (p->n_rows - row) {
    case 1:
        multiply_rows(p, row, type, 1, 8);
        break;
    case 2:
        multiply_rows(p, row, type, 2, 4);
        break;
    case 3:
        multiply_rows(p, row, type, 3, 2);
        break;
    case 4:
        multiply_rows(p, row, type, 4, 2);
        break;
    case 5:
        multiply_rows(p, row, type, 5, 2);
        break;
    }
}

/* Bytes are dear to widen, so several passes over b share a copy. The result is the same to the bit. */
UNSANITIZED static void multiply_widened(const struct product *p)
{
    _Alignas(CACHE_LINE_BYTES) float b[MAX_DEPTH * STRIP];
    const uint8_t *codes = p->b;
    const bool is_fp8 = p->b_type == DTYPE_FP8;
    for (int i = 0; i < p->depth * STRIP; i += LANES)
        vec_store(b + i, is_fp8 ? vec_widen(codes + i, DTYPE_FP8) : vec_widen(codes + i, DTYPE_E3M4));
    struct product widened = *p;
    widened.b = b;
    multiply_as(&widened, DTYPE_F32);
}

UNSANITIZED static void multiply(const struct product *p)
{
    if (p->b_type == DTYPE_BF16)
        multiply_as(p, DTYPE_BF16);
    else if (p->b_type == DTYPE_F16)
        multiply_as(p, DTYPE_F16);
    else if (p->b_type == DTYPE_F32)
        multiply_as(p, DTYPE_F32);
    else if (p->n_rows > MAX_ROWS)
        multiply_widened(p);
    else if (p->b_type == DTYPE_FP8)
        multiply_as(p, DTYPE_FP8);
    else
        multiply_as(p, DTYPE_E3M4);
}

VEC_INLINE void widen_as(float *dst, const char *src, enum dtype type, int n, float scale)
{
    const size_t size_bytes = dtype_size_bytes(type);
    const float factor = widen_factor(type);
    int i = 0;
    for (; i + LANES <= n; i += LANES)
        vec_store(dst + i, vec_widen(src + i * size_bytes, type) * factor * scale);
    if (i < n) {
        uint16_t codes[2 * LANES] = {0};
        memcpy(codes, src + i * size_bytes, (n - i) * size_bytes);
        vec tail = vec_widen(codes, type) * factor * scale;
        memcpy(dst + i, &tail, (n - i) * sizeof(float));
    }
}

static void widen(float *dst, const void *src, enum dtype type, int n, float scale)
{
    if (type == DTYPE_BF16)
        widen_as(dst, src, DTYPE_BF16, n, scale);
    else if (type == DTYPE_F16)
        widen_as(dst, src, DTYPE_F16, n, scale);
    else if (type == DTYPE_F32)
        widen_as(dst, src, DTYPE_F32, n, scale);
    else if (type == DTYPE_FP8)
        widen_as(dst, src, DTYPE_FP8, n, scale);
    else
        widen_as(dst, src, DTYPE_E3M4, n, scale);
}

static void narrow(void *dst, enum dtype type, const float *src, int n, float scale)
{
    if (type == DTYPE_BF16)
        for (int i = 0; i < n; i++)
            ((uint16_t *)dst)[i] = bf16_from_float(src[i] * scale);
    else if (type == DTYPE_F16)
        for (int i = 0; i < n; i++)
            ((uint16_t *)dst)[i] = f16_from_float(src[i] * scale);
    else if (type == DTYPE_F32)
        for (int i = 0; i < n; i++)
            ((float *)dst)[i] = src[i] * scale;
    else if (type == DTYPE_FP8)
        for (int i = 0; i < n; i++)
            ((uint8_t *)dst)[i] = fp8_from_float(src[i] * scale);
    else
        for (int i = 0; i < n; i++)
            ((uint8_t *)dst)[i] = e3m4_from_float(src[i] * scale);
}

UNSANITIZED static void add_outer(float *state, float decay, const float *keys, int n_keys,
                                  const float *values)
{
    /* Adding this and taking it away again stops a fading state short of the subnormals, which are slow. */
    const float flush = 0x1p-90f;
    for (int i = 0; i < n_keys; i++, state += STRIP) {
        const vec key = vec_all(keys[i]);
#pragma GCC unroll 16
        for (int j = 0; j < STRIP; j += LANES) {
            const vec past = vec_fma(vec_load(state + j), vec_all(decay), vec_all(flush));
            vec_store(state + j, vec_fma(key, vec_load(values + j), past) - flush);
        }
    }
}

static float largest(const float *x, int n)
{
    vec best = vec_all(-INFINITY);
    for (int i = 0; i < n; i += LANES)
        best = vec_select(vec_load(x + i) > best, vec_load(x + i), best);
    float result = best[0];
    for (int i = 1; i < LANES; i++)
        result = MAX(result, best[i]);
    return result;
}

static float exponentiate(float *x, int n, float shift)
{
    vec sums = {0};
    for (int i = 0; i < n; i += LANES) {
        vec power = vec_exp(vec_load(x + i) - shift);
        vec_store(x + i, power);
        sums += power;
    }
    float sum = 0;
    for (int i = 0; i < LANES; i++)
        sum += sums[i];
    return sum;
}

#define LOOPS(name, multiply_4bit)                                                                           \
    {                                                                                                        \
        name, multiply, multiply_4bit, widen, narrow, add_outer, largest, exponentiate                       \
    }

#ifdef X86_LOOPS
const struct cpu_loops cpu_loops_avx2 = LOOPS("AVX2", multiply_4bit_avx2);
const struct cpu_loops cpu_loops_avx512 = LOOPS("AVX2 and AVX-512", multiply_4bit_avx512);
#else
const struct cpu_loops cpu_loops_portable = LOOPS("portable", multiply_4bit_portable);
#endif
