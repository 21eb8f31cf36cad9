#include "tests/kernels/operands.h"

#include <math.h>

#include "kernels/numeric.h"

const char *dtype_name(enum dtype type)
{
    return type == DTYPE_BF16 ? "bf16" : type == DTYPE_F16 ? "fp16" : type == DTYPE_F32 ? "fp32" : "fp8";
}

const char *kind_name(enum row_kind kind)
{
    return kind == ROWS_PREFILL ? "prefill" : "decode";
}

const char *product_name(enum weight_format format, enum dtype input_type)
{
    static const char *const names[N_WEIGHT_FORMATS] = {"bf16",      "fp16",     "fp32",  "fp8-widened",
                                                        "int4-g128", "int4-g32", "nvfp4", "mxfp4"};
    return input_type == DTYPE_FP8 ? "fp8" : names[format];
}

float *random_rows(int32_t n_rows, int32_t width, float deviation)
{
    float *values = HOST_ARRAY(float, (size_t)n_rows *width), size = 0;
    const uint64_t stream = random_bits();
    for (int64_t i = 0; i < (int64_t)n_rows * width;) {
        for (int32_t column = 0; column < width; column++, i++) {
            if (column % FP8_BLOCK == 0)
                size = deviation * exp2f(random_between(-1.5f, 1));
            values[i] = size * normal_at(stream, i);
        }
    }
    return values;
}

float *random_floats(int32_t n, float low, float high)
{
    float *values = HOST_ARRAY(float, n);
    for (int32_t i = 0; i < n; i++)
        values[i] = random_between(low, high);
    return values;
}

static size_t data_bytes(const struct activations *a, int32_t n_rows)
{
    return (size_t)n_rows * a->stride * dtype_size_bytes(a->type);
}

static size_t scales_bytes(const struct activations *a, int32_t width)
{
    return (size_t)CEIL_DIV(width, FP8_BLOCK) * a->scale_stride * sizeof(float);
}

static size_t scale_index(const struct activations *a, int32_t row, int32_t column)
{
    return (size_t)(column / FP8_BLOCK) * a->scale_stride + row;
}

struct activations activations_new(const char *label, enum dtype type, int32_t n_rows, int32_t width)
{
    struct activations a = {.type = type, .stride = ROUND_UP(width, ROW_ALIGN) + ROW_ALIGN};
    a.data = device_new(label, data_bytes(&a, n_rows));
    if (type == DTYPE_FP8) {
        a.scale_stride = ROUND_UP(n_rows, ROW_ALIGN) + ROW_ALIGN;
        a.scales = device_new("the scales of FP8 rows", scales_bytes(&a, width));
    }
    return a;
}

struct activations activations_upload(const char *label, enum dtype type, float *values, int32_t n_rows,
                                      int32_t width)
{
    const struct activations a = activations_new(label, type, n_rows, width);
    void *codes = memset(host_new(data_bytes(&a, n_rows)), POISON, data_bytes(&a, n_rows));
    float *scales = memset(host_new(scales_bytes(&a, width)), POISON, scales_bytes(&a, width));
    for (int32_t row = 0; row < n_rows; row++) {
        for (int32_t first = 0; first < width; first += FP8_BLOCK) {
            float *group = values + (size_t)row * width + first, scale = 1;
            const int32_t n = MIN(width - first, FP8_BLOCK);
            if (type == DTYPE_FP8) {
                float amax = FP8_MIN_AMAX;
                for (int32_t i = 0; i < n; i++)
                    amax = MAX(amax, fabsf(group[i]));
                scales[scale_index(&a, row, first)] = scale = amax / FP8_MAX;
            }
            for (int32_t i = 0; i < n; i++) {
                const size_t index = (size_t)row * a.stride + first + i;
                encode(type, codes, index, group[i] / scale);
                group[i] = decode(type, codes, index) * scale;
            }
        }
    }
    device->ops->upload(device, a.data, codes, data_bytes(&a, n_rows));
    if (a.scales)
        device->ops->upload(device, a.scales, scales, scales_bytes(&a, width));
    synchronize();
    return a;
}

float *activations_download(const char *label, const struct activations *a, int32_t n_rows, int32_t width)
{
    const uint8_t *codes = from_device(a->data, data_bytes(a, n_rows));
    const float *scales = a->scales ? from_device(a->scales, scales_bytes(a, width)) : NULL;
    const size_t size_bytes = dtype_size_bytes(a->type);
    float *values = HOST_ARRAY(float, (size_t)n_rows *width);
    for (int32_t row = 0; row < n_rows; row++) {
        const uint8_t *row_codes = codes + data_bytes(a, row);
        for (int32_t i = 0; i < width; i++) {
            const float code = decode(a->type, row_codes, i),
                        scale = scales ? scales[scale_index(a, row, i)] : 1;
            CHECK(isfinite(code * scale), "%s[%d][%d] is %g with scale %g: unwritten, or made from poison",
                  label, row, i, code, scale);
            values[(size_t)row * width + i] = code * scale;
        }
        for (size_t i = ROUND_UP(width, ROW_ALIGN) * size_bytes; i < a->stride * size_bytes; i++)
            CHECK(row_codes[i] == POISON, "%s[%d][%zu] was written, past the width of %d", label, row,
                  i / size_bytes, width);
    }
    return values;
}

/* Half the distance between the type's numbers around `magnitude`. */
static double rounding_error(enum dtype type, double magnitude)
{
    const int n_mantissa_bits = type == DTYPE_BF16 ? 7 : type == DTYPE_F16 ? 10 : type == DTYPE_F32 ? 23 : 3;
    const double min_normal = type == DTYPE_F16 ? 0x1p-14 : type == DTYPE_FP8 ? 0x1p-6 : 0x1p-126;
    return ldexp(1, ilogb(fmax(magnitude, min_normal)) - n_mantissa_bits - 1);
}

/* An FP8 group's largest code is 448, which gives its scale away. */
static double check_fp8_scale(const char *label, int32_t row, const float *got, const struct expected *wanted,
                              int32_t first, int32_t end)
{
    double amax = 0, low = 0, high = 0;
    for (int32_t i = first; i < end; i++) {
        amax = fmax(amax, fabsf(got[i]));
        low = fmax(low, fabs(wanted[i].value) - wanted[i].slack);
        high = fmax(high, fabs(wanted[i].value) + wanted[i].slack);
    }
    CHECK(low < FP8_MIN_AMAX || (amax >= low * (1 - 1e-6) && amax <= high * (1 + 1e-6)),
          "%s[%d][%d..%d) reaches %.8g, wanted %.8g to %.8g: the FP8 scale is wrong", label, row, first, end,
          amax, low, high);
    return fmax(amax, FP8_MIN_AMAX) / FP8_MAX;
}

void expect_row(const char *label, int32_t row, enum dtype type, const float *got,
                const struct expected *wanted, int32_t width)
{
    double scale = 1;
    for (int32_t i = 0; i < width; i++) {
        if (type == DTYPE_FP8 && i % FP8_BLOCK == 0)
            scale = check_fp8_scale(label, row, got, wanted, i, MIN(i + FP8_BLOCK, width));
        const double magnitude = fabs(wanted[i].value) + wanted[i].slack;
        const double allowed = wanted[i].slack + 1.0001 * scale * rounding_error(type, magnitude / scale);
        CHECK(fabs(got[i] - wanted[i].value) <= allowed, "%s[%d][%d] is %.8g, wanted %.8g within %.3g", label,
              row, i, got[i], wanted[i].value, allowed);
    }
}

void expect_same_row(const char *label, int32_t row, const float *got, const float *wanted, int32_t width)
{
    for (int32_t i = 0; i < width; i++)
        CHECK(float_to_bits(got[i]) == float_to_bits(wanted[i]), "%s[%d][%d] is %.9g, wanted exactly %.9g",
              label, row, i, got[i], wanted[i]);
}

struct matrix_draw {
    const struct matrix *w;
    const float *block_sizes;
    uint64_t stream;
};

static void draw_matrix_row(const void *context, int64_t row)
{
    const struct matrix_draw *draw = context;
    const struct matrix *w = draw->w;
    const float *sizes = draw->block_sizes + row / FP8_BLOCK * CEIL_DIV(w->k, FP8_BLOCK);
    for (int32_t i = 0; i < w->k; i++) {
        const float size = w->type == DTYPE_FP8 ? FP8_MAX / 3 : sizes[i / FP8_BLOCK];
        encode(w->type, w->codes, row * w->k + i, size * normal_at(draw->stream, row * w->k + i));
    }
}

struct matrix random_matrix(enum dtype type, int32_t n, int32_t k, bool with_row_scales)
{
    const float size = (type == DTYPE_FP8 ? 3 / FP8_MAX : 1) / sqrtf(k);
    float *block_sizes = random_floats(CEIL_DIV(n, FP8_BLOCK) * CEIL_DIV(k, FP8_BLOCK), size / 2, size * 2);
    const struct matrix w = {
        .codes = host_new((size_t)n * k * dtype_size_bytes(type)),
        .scales = type == DTYPE_FP8 ? block_sizes : NULL,
        .row_scales = with_row_scales ? random_floats(n, 0.5f, 2) : NULL,
        .type = type,
        .n = n,
        .k = k,
    };
    parallel_for(draw_matrix_row, &(struct matrix_draw){&w, block_sizes, random_bits()}, n);
    return w;
}

static size_t block_scales_bytes(int32_t n, int32_t k)
{
    return (size_t)CEIL_DIV(n, FP8_BLOCK) * CEIL_DIV(k, FP8_BLOCK) * sizeof(float);
}

bool multiplies(enum weight_format format, enum dtype input_type)
{
    const struct core_shape shape = {.format = format, .input_type = input_type};
    return device->core->supports(device, &shape, &(struct error){0}) == 0;
}

bool rounds_weights(enum weight_format format, enum row_kind kind)
{
    return device->kind == DEVICE_CUDA && is_int4(format) && kind == ROWS_PREFILL;
}

bool rounds_fp8_weights(void)
{
    return device->kind == DEVICE_CUDA && !multiplies(WEIGHTS_FP8, DTYPE_FP8);
}

void read_weight_row(double *out, const struct matrix *w, int32_t row)
{
    const bool rounds = w->type == DTYPE_FP8 && w->scales && rounds_fp8_weights();
    for (int32_t i = 0; i < w->k; i++) {
        if (!rounds) {
            out[i] = matrix_at(w, row, i);
            continue;
        }
        const float scale = w->scales[row / FP8_BLOCK * CEIL_DIV(w->k, FP8_BLOCK) + i / FP8_BLOCK];
        const float code = fp8_to_float(((const uint8_t *)w->codes)[(size_t)row * w->k + i]);
        out[i] = bf16_to_float(bf16_from_float(code * bf16_to_float(bf16_from_float(scale))));
        out[i] *= w->row_scales ? w->row_scales[row] : 1;
    }
}

struct weights weights_new(enum dtype type, int32_t n, int32_t k, bool with_row_scales)
{
    const enum weight_format format = weight_format_of(type);
    if (!multiplies(format, DTYPE_BF16) && !multiplies(format, DTYPE_FP8))
        skip_case("the device has no weights of this type");
    return (struct weights){
        .data = device_new("weights", weights_size_bytes(n, k, format)),
        .scales = type == DTYPE_FP8 ? device_new("weight scales", block_scales_bytes(n, k)) : NULL,
        .row_scales =
            with_row_scales ? device_new("row scales", ROUND_UP(n, WEIGHT_TILE) * sizeof(float)) : NULL,
        .format = format,
        .n = n,
        .k = k,
    };
}

void weights_pack(const struct weights *dst, const struct matrix *src, int32_t dst_block,
                  int32_t dst_block_stride)
{
    const size_t mark = memory_mark();
    const struct pack_params params = {
        .dst = *dst,
        .dst_block = dst_block,
        .dst_block_stride = dst_block_stride,
        .src = to_device("source", src->codes, (size_t)src->n * src->k * dtype_size_bytes(src->type)),
        .src_scales = to_device("source scales", src->scales, block_scales_bytes(src->n, src->k)),
        .src_row_scales = to_device("source row scales", src->row_scales, src->n * sizeof(float)),
        .src_type = src->type,
        .n_rows = src->n,
    };
    device->core->pack(device, &params);
    synchronize();
    memory_release(mark);
}

struct weights weights_upload(const struct matrix *src)
{
    const struct weights w = weights_new(src->type, src->n, src->k, src->row_scales != NULL);
    weights_pack(&w, src, 0, 1);
    return w;
}
