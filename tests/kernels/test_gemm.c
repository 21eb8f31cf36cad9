#include <math.h>
#include <stdio.h>

#include "kernels/numeric.h"
#include "tests/kernels/operands.h"

enum { BIAS = 1, ROW_SCALES = 2, SWIGLU = 4, OUT_F16 = 8, OUT_F32 = 16, REORDERED = 32, GEGLU = 64 };

struct shape {
    enum case_size size;
    int32_t m, n, k;
    unsigned flags; /* ROW_SCALES counts for FP8 weights only, and REORDERED for INT4. */
};

struct gemm_case {
    struct shape shape;
    enum weight_format format;
    enum dtype in_type;
    enum row_kind kind;
};

/* A GEMM on the device, and its operands on the host. */
struct problem {
    struct gemm_params params;
    struct matrix w;
    float *in, *bias;
    int32_t width;
};

static struct problem problem_new(const struct gemm_case *c)
{
    const struct shape *s = &c->shape;
    const bool gated = s->flags & (SWIGLU | GEGLU);
    if (!multiplies(c->format, c->in_type))
        skip_case("the device does not have this product");
    struct problem p = {.width = gated ? s->n / 2 : s->n};
    struct weights w;
    if (is_4bit(c->format)) {
        w = weights_4bit_new(c->format, s->n, s->k, s->flags & REORDERED);
        p.w = weights_4bit_draw(&w, s->n, 0, 1, SCALES_USUAL);
    } else {
        p.w = random_matrix(weight_format_traits(c->format)->element, s->n, s->k,
                            c->format == WEIGHTS_FP8 && s->flags & ROW_SCALES);
        w = weights_upload(&p.w);
    }
    p.in = random_rows(s->m, s->k, 1);
    p.bias = s->flags & BIAS ? random_floats(ROUND_UP(s->n, WEIGHT_TILE), -2, 2) : NULL;
    p.params = (struct gemm_params){
        .out.type = gated                ? c->in_type
                    : s->flags & OUT_F32 ? DTYPE_F32
                    : s->flags & OUT_F16 ? DTYPE_F16
                                         : DTYPE_BF16,
        .in.type = c->in_type,
        .w = w,
        .bias = to_device("bias", p.bias, ROUND_UP(s->n, WEIGHT_TILE) * sizeof(float)),
        .kind = c->kind,
        .epilogue = gated ? GEMM_GLU : GEMM_PLAIN,
        .glu.kind = s->flags & GEGLU ? GLU_GELU : GLU_SILU,
    };
    return p;
}

static float *run(struct problem *p, int32_t n_rows)
{
    p->params.out = activations_new("out", p->params.out.type, n_rows, p->width);
    p->params.n_rows = n_rows;
    device->core->gemm(device, &p->params);
    return activations_download("out", &p->params.out, n_rows, p->width);
}

/* Leaves the host's input as it is, so that every run rounds the same values. */
static float *run_rows(struct problem *p, int32_t first_row, int32_t n_rows)
{
    const size_t size_bytes = (size_t)n_rows * p->w.k * sizeof(float);
    float *in = memcpy(host_new(size_bytes), p->in + (size_t)first_row * p->w.k, size_bytes);
    p->params.in = activations_upload("in", p->params.in.type, in, n_rows, p->w.k);
    return run(p, n_rows);
}

enum { MAX_K = 16384 };

/* Rows 0, stride, 2 stride and so on, and the last. */
struct sampled_rows {
    const struct problem *problem;
    int32_t n, stride;
    struct expected *y; /* [n][w.n] */
};

static int32_t sampled_row(const struct sampled_rows *rows, int32_t i)
{
    return MIN(i * rows->stride, rows->problem->params.n_rows - 1);
}

static void expect_output(const void *context, int64_t output)
{
    const struct sampled_rows *rows = context;
    const struct problem *p = rows->problem;
    /* Hopper adds FP8 products in about 14 bits, within each group of 128. */
    const bool is_fp8_sum = device->kind == DEVICE_CUDA && p->params.in.type == DTYPE_FP8;
    const double precision = is_fp8_sum                                           ? 0x1p-8
                             : rounds_weights(p->params.w.format, p->params.kind) ? 0x1p-6
                                                                                  : 1e-4;
    double w[MAX_K];
    read_weight_row(w, &p->w, output);
    for (int32_t i = 0; i < rows->n; i++) {
        struct expected *y = &rows->y[(size_t)i * p->w.n + output];
        *y = reference_dot(p->in + (size_t)sampled_row(rows, i) * p->w.k, w, p->w.k, precision);
        y->value += p->bias ? p->bias[output] : 0;
    }
}

static struct sampled_rows expect_products(const struct problem *p)
{
    struct sampled_rows rows = {p, .stride = sampling_stride(p->params.n_rows, (double)p->w.n * p->w.k)};
    rows.n = CEIL_DIV(p->params.n_rows - 1, rows.stride) + 1;
    rows.y = HOST_ARRAY(struct expected, (size_t)rows.n * p->w.n);
    parallel_for(expect_output, &rows, p->w.n);
    for (int32_t i = 0; p->params.epilogue == GEMM_GLU && i < rows.n; i++) {
        struct expected *y = rows.y + (size_t)i * p->w.n;
        for (int32_t column = 0; column < p->width; column++) {
            const int32_t gate = column / WEIGHT_TILE * 2 * WEIGHT_TILE + column % WEIGHT_TILE;
            y[column] = reference_glu(p->params.glu, y[gate], y[gate + WEIGHT_TILE]);
        }
    }
    return rows;
}

static void check_products(const char *label, const struct sampled_rows *rows, const float *out)
{
    const struct problem *p = rows->problem;
    for (int32_t i = 0; i < rows->n; i++) {
        const int32_t row = sampled_row(rows, i);
        expect_row(label, row, p->params.out.type, out + (size_t)row * p->width, rows->y + (size_t)i * p->w.n,
                   p->width);
    }
}

static void test_gemm(const void *argument)
{
    const struct gemm_case *c = argument;
    struct problem p = problem_new(c);
    p.params.in = activations_upload("in", c->in_type, p.in, c->shape.m, c->shape.k);
    const float *out = run(&p, c->shape.m);
    const struct sampled_rows rows = expect_products(&p);
    check_products("out", &rows, out);
}

static void test_invariance(const void *argument)
{
    const struct gemm_case *c = argument;
    struct problem p = problem_new(c);
    const float *whole = run_rows(&p, 0, c->shape.m);
    static const int32_t batch_sizes[] = {1, 2, 7, 9, 17, 33, 65, 129, 257, 600};
    for (size_t i = 0; i < ARRAY_LEN(batch_sizes) && batch_sizes[i] < c->shape.m; i++) {
        const int32_t n_rows = batch_sizes[i], first = random_below(c->shape.m - n_rows + 1);
        const float *part = run_rows(&p, first, n_rows);
        for (int32_t row = 0; row < n_rows; row++)
            expect_same_row("a smaller batch's out", row, part + (size_t)row * p.width,
                            whole + (size_t)(first + row) * p.width, p.width);
    }
}

/* The split-K acceptance case. Its operands come in AMD's e4m3fnuz, which reaches 240. */

#define FNUZ_MAX 240.0f

/* An e4m3fnuz byte means half of what it does in e4m3fn, but has one more number at the top. */
static uint8_t fnuz_from_float(float value)
{
    const uint8_t magnitude = fabsf(value) > 232 ? 0x7f : fp8_from_float(2 * fabsf(value));
    return magnitude && value < 0 ? magnitude | 0x80 : magnitude;
}

/* Keeps the value, and so the scale. Only odd codes below 16 have to round. */
static uint8_t fp8_from_fnuz(uint8_t code)
{
    const unsigned magnitude = code & 0x7f;
    return code == 0x80
               ? 0x7f
               : (code & 0x80) | (magnitude >= 16 ? magnitude - 8 : shift_right_to_even(magnitude, 1));
}

struct fnuz_draw {
    uint8_t *codes; /* [n_rows][k] */
    float *scales;  /* The scale of block row r and group g is at r * row_step + g * group_step. */
    int32_t k, block_rows, row_step, group_step;
    uint64_t stream;
};

static void draw_fnuz_block(const void *context, int64_t index)
{
    const struct fnuz_draw *d = context;
    const int64_t block_row = index / (d->k / FP8_BLOCK), group = index % (d->k / FP8_BLOCK);
    const int n = d->block_rows * FP8_BLOCK;
    float values[FP8_BLOCK * FP8_BLOCK], amax = FP8_MIN_AMAX;
    for (int i = 0; i < n; i++) {
        values[i] = normal_at(d->stream, index * n + i);
        amax = MAX(amax, fabsf(values[i]));
    }
    d->scales[block_row * d->row_step + group * d->group_step] = amax / FNUZ_MAX;
    uint8_t *codes = d->codes + block_row * d->block_rows * d->k + group * FP8_BLOCK;
    for (int i = 0; i < n; i++)
        codes[i / FP8_BLOCK * d->k + i % FP8_BLOCK] =
            fp8_from_fnuz(fnuz_from_float(values[i] * (FNUZ_MAX / amax)));
}

static void test_split_k_against_data_parallel(const void *argument)
{
    const struct shape *s = argument;
    if (!multiplies(WEIGHTS_FP8, DTYPE_FP8))
        skip_case("the device does not have this product");
    const int32_t m = s->m, n = s->n, k = s->k, n_groups = k / FP8_BLOCK;
    const struct fnuz_draw a = {HOST_ARRAY(uint8_t, m * k),
                                HOST_ARRAY(float, n_groups *FP8_BLOCK),
                                k,
                                1,
                                1,
                                FP8_BLOCK,
                                random_bits()};
    const struct fnuz_draw b = {HOST_ARRAY(uint8_t, (size_t)n * k),
                                HOST_ARRAY(float, n / FP8_BLOCK * n_groups),
                                k,
                                FP8_BLOCK,
                                n_groups,
                                1,
                                random_bits()};
    parallel_for(draw_fnuz_block, &a, m * n_groups);
    parallel_for(draw_fnuz_block, &b, n / FP8_BLOCK * n_groups);

    struct problem p = {
        .w = {b.codes, b.scales, NULL, DTYPE_FP8, n, k}, .in = HOST_ARRAY(float, m *k), .width = n};
    for (int32_t i = 0; i < m * k; i++)
        p.in[i] = fp8_to_float(a.codes[i]) * a.scales[i % k / FP8_BLOCK * FP8_BLOCK + i / k];
    p.params.w = weights_upload(&p.w);
    p.params.in = (struct activations){to_device("in", a.codes, m * k),
                                       to_device("in scales", a.scales, n_groups * FP8_BLOCK * sizeof(float)),
                                       DTYPE_FP8, k, FP8_BLOCK};
    p.params.out.type = DTYPE_F16;
    p.params.kind = ROWS_PREFILL;
    const float *parallel = run(&p, m);
    p.params.kind = ROWS_DECODE;
    const float *split = run(&p, m);

    for (int32_t i = 0; i < m * n; i++)
        CHECK(fabsf(parallel[i] - split[i]) <= 0.1f + 0.05f * fabsf(split[i]),
              "out[%d][%d] is %g data-parallel and %g split-K", i / n, i % n, parallel[i], split[i]);
    const struct sampled_rows rows = expect_products(&p);
    check_products("data-parallel out", &rows, parallel);
    check_products("split-K out", &rows, split);
}

static const struct shape shapes[] = {
    {SMALL, 1, 128, 128, OUT_F32},
    {SMALL, 3, 200, 576, BIAS},
    {SMALL, 8, 128, 2048, OUT_F32},
    {SMALL, 11, 72, 2184, OUT_F16 | BIAS | ROW_SCALES},
    {SMALL, 16, 512, 256, SWIGLU},
    {SMALL, 22, 256, 1088, SWIGLU | ROW_SCALES},
    {SMALL, 33, 131, 64, OUT_F32 | BIAS},
    {SMALL, 65, 128, 384, ROW_SCALES},
    {SMALL, 130, 256, 200, SWIGLU},
    {SMALL, 300, 136, 136, OUT_F16},
    {SMALL, 5, 256, 704, GEGLU},
    {SMALL, 70, 256, 136, GEGLU | ROW_SCALES},
    {SMALL, 1030, 900, 8, 0},
    {MEDIUM, 2, 576, 1536, 0},
    {MEDIUM, 5, 3072, 576, SWIGLU},
    {MEDIUM, 64, 960, 576, BIAS},
    {MEDIUM, 127, 576, 4096, OUT_F32 | ROW_SCALES},
    {MEDIUM, 128, 1024, 2048, SWIGLU},
    {MEDIUM, 257, 1000, 2048, OUT_F32 | BIAS},
    {GPU_ONLY, 1, 4608, 4096, BIAS},
    {GPU_ONLY, 7, 73448, 1024, OUT_F32},
    {GPU_ONLY, 32, 32768, 4096, SWIGLU},
    {GPU_ONLY, 40, 4352, 2816, GEGLU},
    {GPU_ONLY, 200, 4096, 16384, 0},
    {GPU_ONLY, 1100, 8192, 2048, SWIGLU | ROW_SCALES},
    {GPU_ONLY, 4099, 4608, 1024, BIAS},
};

/* For the formats that only the CPU has. */
static const struct shape rare_shapes[] = {
    {SMALL, 1, 200, 576, OUT_F32 | BIAS},
    {SMALL, 53, 256, 203, SWIGLU},
};

/* For narrow weights by bf16 rows. Those of several rows are also invariance cases. */
static const struct shape widened_shapes[] = {
    {SMALL, 1, 200, 576, OUT_F32 | BIAS | ROW_SCALES},
    {SMALL, 18, 300, 523, OUT_F32 | REORDERED},
    {SMALL, 20, 256, 704, SWIGLU},
    {SMALL, 2, 128, 2880, OUT_F32},
    {SMALL, 35, 512, 520, GEGLU},
    {SMALL, 130, 900, 72, OUT_F16 | BIAS},
    {MEDIUM, 70, 576, 1024, OUT_F32},
    {GPU_ONLY, 40, 2880, 2112, OUT_F32 | BIAS},
    {GPU_ONLY, 1100, 8192, 1024, SWIGLU},
    {GPU_ONLY, 300, 4096, 2048, OUT_F32 | REORDERED},
};

static const struct shape invariance_shapes[] = {
    {SMALL, 20, 128, 1024, OUT_F32},          {SMALL, 66, 256, 72, GEGLU},
    {MEDIUM, 300, 576, 2048, OUT_F32 | BIAS}, {MEDIUM, 300, 512, 576, SWIGLU},
    {GPU_ONLY, 700, 4096, 4096, OUT_F32},
};

static const struct shape split_k_shapes[] = {
    {SMALL, 64, 128, 1024, 0},
    {MEDIUM, 64, 4096, 4096, 0},
    {GPU_ONLY, 64, 8192, 8192, 0},
    {GPU_ONLY, 64, 53248, 16384, 0},
};

static void add_shapes(void (*test)(const void *), const struct shape *list, size_t n_shapes,
                       enum weight_format format, enum dtype in_type)
{
    static struct gemm_case cases[512];
    static size_t n_cases;
    const bool is_invariance = test == test_invariance;
    for (enum row_kind kind = ROWS_PREFILL; kind <= ROWS_DECODE; kind++) {
        for (const struct shape *s = list; s < list + n_shapes; s++) {
            if (is_invariance && s->m == 1)
                continue;
            cases[n_cases] = (struct gemm_case){*s, format, in_type, kind};
            add_case(test, &cases[n_cases++], s->size, "gemm/%s%s/%s/m%d-n%d-k%d%s%s%s%s%s",
                     is_invariance ? "invariance/" : "", kind_name(kind), product_name(format, in_type), s->m,
                     s->n, s->k,
                     s->flags & SWIGLU  ? "-swiglu"
                     : s->flags & GEGLU ? "-geglu"
                                        : "",
                     s->flags & BIAS ? "-bias" : "",
                     s->flags & ROW_SCALES && format == WEIGHTS_FP8 ? "-rowscales" : "",
                     s->flags & REORDERED && is_int4(format) ? "-reordered" : "",
                     s->flags & OUT_F32   ? "-to32"
                     : s->flags & OUT_F16 ? "-to16"
                                          : "");
        }
    }
}

void add_gemm_cases(void)
{
    for (enum weight_format format = 0; format < N_WEIGHT_FORMATS; format++) {
        const struct weight_traits *traits = weight_format_traits(format);
        if (format == WEIGHTS_BF16 || format == WEIGHTS_FP8) {
            add_shapes(test_gemm, shapes, ARRAY_LEN(shapes), format, traits->element);
            add_shapes(test_invariance, invariance_shapes, ARRAY_LEN(invariance_shapes), format,
                       traits->element);
        }
        if (traits->bits <= 8) {
            add_shapes(test_gemm, widened_shapes, ARRAY_LEN(widened_shapes), format, DTYPE_BF16);
            add_shapes(test_invariance, widened_shapes, ARRAY_LEN(widened_shapes), format, DTYPE_BF16);
        } else if (format != WEIGHTS_BF16) {
            add_shapes(test_gemm, rare_shapes, ARRAY_LEN(rare_shapes), format, DTYPE_BF16);
        }
    }
    for (const struct shape *s = split_k_shapes; s < split_k_shapes + ARRAY_LEN(split_k_shapes); s++)
        add_case(test_split_k_against_data_parallel, s, s->size,
                 "gemm/split-k-against-data-parallel/m%d-n%d-k%d", s->m, s->n, s->k);
}
