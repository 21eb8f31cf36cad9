/* pack, embed and fill_random. The order of packed weights is private, so they are read back through embed(),
 * or if narrow through a GEMM with the identity. */
#include "kernels/draw.h"
#include "kernels/numeric.h"
#include "tests/kernels/operands.h"

struct pack_case {
    enum dtype src_type, dst_type;
    bool with_row_scales, without_scales;
};

enum { K = 200, N_FIRST = 256, N_SECOND = 150, N = 3 * WEIGHT_TILE + N_SECOND - WEIGHT_TILE };

/* [N][K] */
static float *read_back(const struct weights *w, enum row_kind kind)
{
    if (weight_format_traits(w->format)->bits > 8) {
        int32_t tokens[N];
        for (int32_t i = 0; i < N; i++)
            tokens[i] = i;
        const struct embed_params params = {device_new("residual", sizeof(float[N][K])),
                                            *w,
                                            to_device("tokens", tokens, sizeof tokens),
                                            N,
                                            1,
                                            0};
        device->core->embed(device, &params);
        return from_device(params.residual, sizeof(float[N][K]));
    }
    float *identity = HOST_ARRAY(float, K *K), *values = HOST_ARRAY(float, N *K);
    for (int32_t i = 0; i < K; i++)
        identity[i * K + i] = 1;
    const enum dtype in_type = multiplies(w->format, DTYPE_FP8) ? DTYPE_FP8 : DTYPE_BF16;
    const struct gemm_params params = {.out = activations_new("out", DTYPE_F32, K, N),
                                       .in = activations_upload("in", in_type, identity, K, K),
                                       .w = *w,
                                       .n_rows = K,
                                       .kind = kind};
    device->core->gemm(device, &params);
    const float *transposed = activations_download("out", &params.out, K, N);
    for (int32_t i = 0; i < N * K; i++)
        values[i] = transposed[i % K * N + i / K];
    return values;
}

static float block_amax(const struct matrix *src, int32_t row, int32_t column)
{
    const int32_t top = row / FP8_BLOCK * FP8_BLOCK, left = column / FP8_BLOCK * FP8_BLOCK;
    float amax = FP8_MIN_AMAX;
    for (int32_t r = top; r < MIN(top + FP8_BLOCK, src->n); r++)
        for (int32_t c = left; c < MIN(left + FP8_BLOCK, src->k); c++)
            amax = fmaxf(amax, fabsf((float)matrix_at(src, r, c)));
    return amax;
}

/* Two matrices go into alternate block rows, as gate and up do. The second ends in a partial block. */
static void test_pack(const void *argument)
{
    const struct pack_case *c = argument;
    const bool quantises = c->dst_type == DTYPE_FP8 && c->src_type != DTYPE_FP8;
    struct matrix sources[] = {random_matrix(c->src_type, N_FIRST, K, false),
                               random_matrix(c->src_type, N_SECOND, K, c->with_row_scales)};
    if (c->without_scales)
        sources[1].scales = NULL;
    const struct weights w = weights_new(c->dst_type, N, K, c->with_row_scales && c->dst_type == DTYPE_FP8);
    weights_pack(&w, &sources[1], 1, 2);
    weights_pack(&w, &sources[0], 0, 2);

    const float *got = read_back(&w, ROWS_PREFILL);
    float amax[CEIL_DIV(K, FP8_BLOCK)] = {0};
    for (int32_t row = 0; row < N; row++) {
        const struct matrix *src = &sources[row / WEIGHT_TILE % 2];
        const int32_t src_row = row / (2 * WEIGHT_TILE) * WEIGHT_TILE + row % WEIGHT_TILE;
        struct expected wanted[K];
        for (int32_t i = 0; i < K; i++) {
            if (row % FP8_BLOCK == 0 && i % FP8_BLOCK == 0)
                amax[i / FP8_BLOCK] = block_amax(src, src_row, i);
            const float a = amax[i / FP8_BLOCK];
            double value = matrix_at(src, src_row, i);
            if (quantises)
                value = fp8_to_float(fp8_from_float((float)value * (FP8_MAX / a))) * (a / FP8_MAX);
            wanted[i] = (struct expected){
                value, (w.format == WEIGHTS_FP8 && rounds_fp8_weights() ? 0x1p-7 : 1e-6) * fabs(value)};
        }
        expect_row("weights", row, c->dst_type == DTYPE_FP8 ? DTYPE_F32 : c->dst_type, got + row * K, wanted,
                   K);
    }
}

/* The same for 4-bit weights, which come back exactly over the whole range of their scales. */
static void test_pack_4bit(const void *argument)
{
    const enum weight_format format = *(const enum weight_format *)argument;
    const struct weights w = weights_4bit_new(format, N, K, false);
    const struct matrix sources[] = {weights_4bit_draw(&w, N_FIRST, 0, 2, SCALES_EXTREME),
                                     weights_4bit_draw(&w, N_SECOND, 1, 2, SCALES_EXTREME)};
    for (enum row_kind kind = ROWS_PREFILL; kind <= ROWS_DECODE; kind++) {
        const float *got = read_back(&w, kind);
        for (int32_t i = 0; i < N * K; i++) {
            const int32_t row = i / K, src_row = row / (2 * WEIGHT_TILE) * WEIGHT_TILE + row % WEIGHT_TILE;
            const float exact = matrix_at(&sources[row / WEIGHT_TILE % 2], src_row, i % K);
            const float rounded =
                rounds_weights(format, kind) ? bf16_to_float(bf16_from_float(exact)) : exact;
            CHECK(got[i] == exact || got[i] == rounded, "weights[%d][%d] is %.9g in %s, wanted %.9g", row,
                  i % K, got[i], kind_name(kind), exact);
        }
    }
}

static const struct pack_case pack_cases[] = {
    {DTYPE_BF16, DTYPE_BF16, false, false}, {DTYPE_F16, DTYPE_BF16, false, false},
    {DTYPE_F32, DTYPE_BF16, false, false},  {DTYPE_FP8, DTYPE_BF16, true, false},
    {DTYPE_BF16, DTYPE_FP8, false, false},  {DTYPE_F16, DTYPE_FP8, false, false},
    {DTYPE_F32, DTYPE_FP8, false, false},   {DTYPE_FP8, DTYPE_FP8, false, false},
    {DTYPE_FP8, DTYPE_FP8, true, true},     {DTYPE_F16, DTYPE_F16, false, false},
    {DTYPE_F32, DTYPE_F32, false, false},
};

static void test_embed(const void *argument)
{
    enum { N_TOKENS = 300, WIDTH = 576 };
    static const int32_t tokens[] = {0, N_TOKENS - 1, 77, 128, 256, 127, 0};
    const struct matrix table = random_matrix(*(const enum dtype *)argument, N_TOKENS, WIDTH, false);
    const size_t size_bytes = ARRAY_LEN(tokens) * WIDTH * sizeof(float);
    const struct embed_params params = {
        .residual = device_new("residual", size_bytes),
        .table = weights_upload(&table),
        .tokens = to_device("tokens", tokens, sizeof tokens),
        .n_rows = ARRAY_LEN(tokens),
        .scale = 12,
    };
    device->core->embed(device, &params);
    const float *got = from_device(params.residual, size_bytes);
    for (int32_t row = 0; row < params.n_rows; row++) {
        float wanted[WIDTH];
        for (int32_t i = 0; i < WIDTH; i++)
            wanted[i] = params.scale * matrix_at(&table, tokens[row], i);
        expect_same_row("residual", row, got + row * WIDTH, wanted, WIDTH);
    }
}

static void test_embed_normalised(const void *argument)
{
    enum { N_TOKENS = 130 };
    static const int32_t tokens[] = {0, N_TOKENS - 1, 77};
    const int32_t width = *(const int32_t *)argument;
    const struct matrix table = random_matrix(DTYPE_BF16, N_TOKENS, width, false);
    const size_t size_bytes = ARRAY_LEN(tokens) * width * sizeof(float);
    const struct embed_params params = {
        .residual = device_new("residual", size_bytes),
        .table = weights_upload(&table),
        .tokens = to_device("tokens", tokens, sizeof tokens),
        .n_rows = ARRAY_LEN(tokens),
        .scale = 3,
        .norm_eps = 1e-4f, /* Large enough to show, beside the rows' mean squares. */
    };
    device->core->embed(device, &params);
    const float *got = from_device(params.residual, size_bytes);
    double *x = HOST_ARRAY(double, width);
    struct expected *wanted = HOST_ARRAY(struct expected, width);
    for (int32_t row = 0; row < params.n_rows; row++) {
        for (int32_t i = 0; i < width; i++)
            x[i] = matrix_at(&table, tokens[row], i);
        reference_rms_norm(x, NULL, width, params.norm_eps, params.scale);
        for (int32_t i = 0; i < width; i++)
            wanted[i] = (struct expected){x[i], 2e-6 * fabs(x[i])};
        expect_row("residual", row, DTYPE_F32, got + row * width, wanted, width);
    }
}

static void test_fill_random(const void *argument __attribute__((unused)))
{
    enum { N_VALUES = 70001 };
    const struct fill_random_params params = {device_new("dst", N_VALUES * sizeof(uint16_t)), N_VALUES,
                                              random_bits(), 0.02f};
    device->core->fill_random(device, &params);
    const uint16_t *got = from_device(params.dst, N_VALUES * sizeof *got);
    double sum = 0, squares = 0;
    for (int32_t i = 0; i < N_VALUES; i++) {
        const uint16_t wanted = draw_weight(params.seed, i, params.deviation);
        CHECK(got[i] == wanted, "dst[%d] is %g, wanted %g", i, bf16_to_float(got[i]), bf16_to_float(wanted));
        sum += bf16_to_float(got[i]) / params.deviation;
        squares += pow(bf16_to_float(got[i]) / params.deviation, 2);
    }
    CHECK(fabs(sum / N_VALUES) < 0.02 && fabs(squares / N_VALUES - 1) < 0.03,
          "in deviations, the mean is %g and the variance %g", sum / N_VALUES, squares / N_VALUES);
}

void add_weight_cases(void)
{
    for (const struct pack_case *c = pack_cases; c < pack_cases + ARRAY_LEN(pack_cases); c++)
        add_case(test_pack, c, SMALL, "pack/%s-to-%s%s", dtype_name(c->src_type), dtype_name(c->dst_type),
                 c->with_row_scales ? "-rowscales" : "");
    static const enum weight_format formats[] = {WEIGHTS_INT4_G128, WEIGHTS_INT4_G32, WEIGHTS_NVFP4,
                                                 WEIGHTS_MXFP4};
    for (size_t i = 0; i < ARRAY_LEN(formats); i++)
        add_case(test_pack_4bit, &formats[i], SMALL, "pack/%s", product_name(formats[i], DTYPE_BF16));
    static const enum dtype table_types[] = {DTYPE_BF16, DTYPE_F16, DTYPE_F32};
    for (size_t i = 0; i < ARRAY_LEN(table_types); i++)
        add_case(test_embed, &table_types[i], SMALL, "embed/%s", dtype_name(table_types[i]));
    static const int32_t widths[] = {8, 576, 6656};
    for (size_t i = 0; i < ARRAY_LEN(widths); i++)
        add_case(test_embed_normalised, &widths[i], SMALL, "embed/normalised/%d", widths[i]);
    add_case(test_fill_random, NULL, SMALL, "fill_random");
}
