#include <math.h>
#include <stdio.h>

#include "kernels/numeric.h"
#include "tests/kernels/operands.h"

enum {
    ROW_SCALES = 1, /* For FP8 weights only. */
    TIED_PAIRS = 2, /* Experts 2i and 2i + 1 have equal logits. */
    ALL_TIED = 4,   /* So every row goes to the first top_k experts. */
    NO_DELTA = 8,
    NORMED_DELTA = 16,
    REORDERED = 32,   /* For INT4 weights only, and not the shared expert's. */
    BF16_SHARED = 64, /* Beside 4-bit weights only. */
    WITH_NAN = 128,   /* It is also run with a NaN in one row. */
};

/* Every layer runs in bf16 and in FP8. This flag adds narrow weights of one format, by bf16 rows. */
#define ALSO(format) (256U << WEIGHTS_##format)
#define ALL_NARROW (ALSO(FP8) | ALSO(INT4_G128) | ALSO(INT4_G32) | ALSO(NVFP4) | ALSO(MXFP4))

struct layer_case {
    const char *name;
    enum case_size size;
    int32_t n_rows;
    struct experts_shape shape;
    unsigned flags;
};

struct experts_case {
    const struct layer_case *layer;
    enum weight_format format;
    enum dtype in_type;
    enum row_kind kind;
};

struct expert {
    struct matrix gate, up, down;
    const float *gate_up_bias, *down_bias; /* Or NULL. */
};

/* A layer on the device, and its operands on the host. */
struct problem {
    struct experts_params params;
    struct matrix router;
    struct expert *experts; /* The shared one is last. */
    float *residual, *delta;
    const float *router_bias, *expert_scales; /* Or NULL. */
};

static struct weights stack_new(enum weight_format format, int32_t n, int32_t k, unsigned flags)
{
    if (is_4bit(format))
        return weights_4bit_new(format, n, k, flags & REORDERED);
    return weights_new(weight_format_traits(format)->element, n, k,
                       format == WEIGHTS_FP8 && flags & ROW_SCALES);
}

static struct matrix draw_into(const struct weights *stack, int32_t n, int32_t block, int32_t block_stride)
{
    if (is_4bit(stack->format))
        return weights_4bit_draw(stack, n, block, block_stride, SCALES_SHORT);
    const struct matrix w =
        random_matrix(weight_format_traits(stack->format)->element, n, stack->k, stack->row_scales != NULL);
    weights_pack(stack, &w, block, block_stride);
    return w;
}

static struct expert_weights experts_new(struct expert *experts, const struct experts_case *c, bool is_shared)
{
    const struct experts_shape *s = &c->layer->shape;
    const int32_t n_experts = is_shared ? 1 : s->n_experts, width = is_shared ? s->shared_width : s->width;
    const int32_t hidden = s->hidden_size;
    const int32_t up_rows = 2 * ROUND_UP(width, WEIGHT_TILE), down_rows = ROUND_UP(hidden, WEIGHT_TILE);
    const unsigned flags = c->layer->flags & ~(is_shared ? REORDERED : 0);
    const enum weight_format format =
        is_shared && is_4bit(c->format) && flags & BF16_SHARED ? WEIGHTS_BF16 : c->format;
    const float *gate_up_bias = s->has_biases ? random_floats(n_experts * up_rows, -1, 1) : NULL;
    const float *down_bias = s->has_biases ? random_floats(n_experts * down_rows, -1, 1) : NULL;
    const struct expert_weights stacks = {
        stack_new(format, n_experts * up_rows, hidden, flags),
        stack_new(format, (n_experts - 1) * down_rows + hidden, width, flags),
        to_device("gate and up bias", gate_up_bias, sizeof(float) * n_experts * up_rows),
        to_device("down bias", down_bias, sizeof(float) * n_experts * down_rows),
    };
    for (int32_t e = 0; e < n_experts; e++) {
        experts[e].gate = draw_into(&stacks.gate_up, width, e * up_rows / WEIGHT_TILE, 2);
        experts[e].up = draw_into(&stacks.gate_up, width, e * up_rows / WEIGHT_TILE + 1, 2);
        experts[e].down = draw_into(&stacks.down, hidden, e * down_rows / WEIGHT_TILE, 1);
        experts[e].gate_up_bias = s->has_biases ? gate_up_bias + (size_t)e * up_rows : NULL;
        experts[e].down_bias = s->has_biases ? down_bias + (size_t)e * down_rows : NULL;
    }
    return stacks;
}

static struct matrix router_new(const struct layer_case *layer)
{
    const struct experts_shape *s = &layer->shape;
    const struct matrix router = random_matrix(
        DTYPE_BF16, s->gates_shared ? shared_gate_row(s) + 1 : s->n_experts, s->hidden_size, false);
    char *rows = router.codes;
    const size_t row_bytes = s->hidden_size * sizeof(uint16_t);
    for (int32_t e = 1; e < s->n_experts; e++)
        if (layer->flags & ALL_TIED || (layer->flags & TIED_PAIRS && e % 2))
            memcpy(rows + e * row_bytes, rows + (e - 1) * row_bytes, row_bytes);
    return router;
}

static struct problem problem_new(const struct experts_case *c)
{
    const struct layer_case *layer = c->layer;
    const struct experts_shape *s = &layer->shape;
    const size_t row_bytes = s->hidden_size * sizeof(float);
    if (!multiplies(c->format, c->in_type))
        skip_case("the device does not have this product");
    struct problem p = {.params = {.shape = *s, .in_type = c->in_type, .kind = c->kind}};
    p.router = router_new(layer);
    p.params.router = weights_upload(&p.router);
    p.experts = HOST_ARRAY(struct expert, s->n_experts + 1);
    p.params.routed = experts_new(p.experts, c, false);
    if (s->shared_width)
        p.params.shared = experts_new(p.experts + s->n_experts, c, true);
    if (s->has_biases) {
        p.router_bias = random_floats(shared_gate_row(s), -2, 2);
        p.params.router_bias = to_device("router bias", p.router_bias, sizeof(float) * shared_gate_row(s));
    }
    if (s->routes_apart) {
        p.expert_scales = random_floats(s->n_experts, 0.5f, 2);
        p.params.expert_scales = to_device("expert scales", p.expert_scales, sizeof(float) * s->n_experts);
        p.params.router_norm =
            to_device("router norm", random_floats(s->hidden_size, -1.5f, 1.5f), row_bytes);
    }
    p.residual = random_rows(layer->n_rows, s->hidden_size, 1);
    p.delta = layer->flags & NO_DELTA ? NULL : random_rows(layer->n_rows, s->hidden_size, 1);
    p.params.input = (struct norm_params){
        .weight = to_device("norm", random_floats(s->hidden_size, 0.5f, 1.5f), row_bytes),
        .width = s->hidden_size,
        .delta_scale = 0.7f,
        .out_scale = 0.9f,
        .eps = 1e-6f,
        .delta_eps = 1e-6f,
    };
    if (layer->flags & NORMED_DELTA)
        p.params.input.delta_weight = to_device("norm", random_floats(s->hidden_size, 0.5f, 1.5f), row_bytes);
    return p;
}

static struct norm_params upload_input(const struct problem *p, int32_t first_row, int32_t n_rows)
{
    struct norm_params input = p->params.input;
    const size_t first = (size_t)first_row * input.width;
    input.n_rows = n_rows;
    input.residual = to_device("residual", p->residual + first, sizeof(float) * n_rows * input.width);
    input.out = activations_new("normed", DTYPE_BF16, n_rows, input.width);
    if (p->delta)
        input.delta = activations_upload("delta", DTYPE_BF16, p->delta + first, n_rows, input.width);
    return input;
}

/* Each is [n_rows][hidden_size]. */
struct result {
    float *out, *residual;
};

/* As in a forward pass, the output takes the place of the delta. */
static struct experts_params mix(const struct problem *p, int32_t first_row, int32_t n_rows)
{
    struct experts_params params = p->params;
    params.input = upload_input(p, first_row, n_rows);
    params.out =
        p->delta ? params.input.delta : activations_new("out", DTYPE_BF16, n_rows, params.input.width);
    params.workspace = device_new("workspace", device->experts->workspace_bytes(&params.shape, n_rows));
    device->experts->mix(device, &params);
    return params;
}

static struct result download(const struct activations *out, const struct norm_params *input)
{
    return (struct result){activations_download("out", out, input->n_rows, input->width),
                           from_device(input->residual, sizeof(float) * input->n_rows * input->width)};
}

static struct result run(const struct problem *p, int32_t first_row, int32_t n_rows)
{
    const struct experts_params params = mix(p, first_row, n_rows);
    return download(&params.out, &params.input);
}

/* The reference */

enum { MAX_WIDTH = 4096 };

/* What rounding to the experts' input type makes of a value, in a group whose largest magnitude is amax. */
static float rounded(enum dtype type, float x, float amax)
{
    return type == DTYPE_FP8 ? fp8_to_float(fp8_from_float(x * (FP8_MAX / amax))) * (amax / FP8_MAX)
                             : bf16_to_float(bf16_from_float(x));
}

/* Rounds values as the device does. A doubt is how far its own may be, where the slack allows another code. */
static void round_row(float *x, float *doubts, const struct expected *exact, int32_t n, enum dtype type)
{
    for (int32_t first = 0; first < n; first += FP8_BLOCK) {
        const int32_t end = MIN(first + FP8_BLOCK, n);
        float amax = FP8_MIN_AMAX, scale_slack = 0;
        for (int32_t i = first; i < end; i++) {
            if (fabs(exact[i].value) > amax) {
                amax = fabs(exact[i].value);
                scale_slack = exact[i].slack / amax;
            }
        }
        for (int32_t i = first; i < end; i++) {
            const double value = exact[i].value, slack = exact[i].slack + fabs(value) * scale_slack;
            x[i] = rounded(type, value, amax);
            doubts[i] = rounded(type, value + slack, amax) - rounded(type, value - slack, amax) + slack;
        }
    }
}

static struct expected project(const struct matrix *w, int32_t output, const float *x, double precision)
{
    double row[MAX_WIDTH];
    read_weight_row(row, w, output);
    return reference_dot(x, row, w->k, precision);
}

static struct expected with_bias(struct expected y, const float *bias, int32_t i)
{
    return bias ? (struct expected){y.value + bias[i], y.slack + 1e-6 * fabsf(bias[i])} : y;
}

static void add_expert(struct expected *out, const struct problem *p, int32_t e, const float *x,
                       double weight)
{
    const struct expert *expert = &p->experts[e];
    /* Hopper adds FP8 products in about 14 bits, within each group of 128. */
    const double precision = device->kind == DEVICE_CUDA && p->params.in_type == DTYPE_FP8 ? 0x1p-10 : 1e-5;
    struct expected exact[MAX_WIDTH];
    float gated[MAX_WIDTH], doubts[MAX_WIDTH];
    for (int32_t i = 0; i < expert->up.n; i++)
        exact[i] =
            reference_glu(p->params.shape.glu,
                          with_bias(project(&expert->gate, i, x, precision), expert->gate_up_bias, 2 * i),
                          with_bias(project(&expert->up, i, x, precision), expert->gate_up_bias, 2 * i + 1));
    round_row(gated, doubts, exact, expert->up.n, p->params.in_type);
    for (int32_t i = 0; i < expert->down.n; i++) {
        const struct expected y =
            with_bias(project(&expert->down, i, gated, 4 * precision), expert->down_bias, i);
        out[i].value += weight * y.value;
        out[i].slack += weight * (y.slack + project(&expert->down, i, doubts, 2).slack + fabs(y.value) / 250);
    }
}

/* False if two logits are so close, without being equal, that either expert may be chosen. */
static bool expect_mixture(struct expected *out, const struct problem *p, const float *normed,
                           const float *routed)
{
    const struct experts_shape *s = &p->params.shape;
    double logits[MAX_EXPERTS], total = 0, last_in = INFINITY, first_out = -INFINITY;
    bool is_chosen[MAX_EXPERTS];
    for (int32_t e = 0; e < s->n_experts; e++)
        logits[e] = with_bias(project(&p->router, e, routed, 0), p->router_bias, e).value;
    for (int32_t e = 0; e < s->n_experts; e++) {
        int32_t n_better = 0;
        for (int32_t other = 0; other < s->n_experts; other++)
            n_better += logits[other] > logits[e] || (logits[other] == logits[e] && other < e);
        is_chosen[e] = n_better < s->top_k;
        total += is_chosen[e] || !s->normalises ? exp(logits[e]) : 0;
        last_in = n_better == s->top_k - 1 ? logits[e] : last_in;
        first_out = n_better == s->top_k ? logits[e] : first_out;
    }
    if (last_in != first_out && last_in - first_out < 1e-4)
        return false;

    struct expected exact[MAX_WIDTH];
    float x[MAX_WIDTH], doubts[MAX_WIDTH];
    for (int32_t i = 0; i < s->hidden_size; i++)
        exact[i] = (struct expected){normed[i], 0};
    round_row(x, doubts, exact, s->hidden_size, p->params.in_type);
    for (int32_t e = 0; e < s->n_experts; e++)
        if (is_chosen[e])
            add_expert(out, p, e, x, exp(logits[e]) / total * (p->expert_scales ? p->expert_scales[e] : 1));
    if (s->shared_width)
        add_expert(out, p, s->n_experts, x,
                   s->gates_shared ? 1 / (1 + exp(-project(&p->router, shared_gate_row(s), routed, 0).value))
                                   : 1);
    return true;
}

/* Rows 0, stride, 2 stride and so on. */
struct sampled_rows {
    const struct problem *problem;
    const float *normed, *routed; /* The experts' input, and the router's. */
    int32_t stride;
    struct expected *out;
    bool *is_certain;
};

static void expect_sampled_row(const void *context, int64_t i)
{
    const struct sampled_rows *rows = context;
    const size_t width = rows->problem->params.shape.hidden_size;
    const size_t first = i * rows->stride * width;
    rows->is_certain[i] =
        expect_mixture(rows->out + i * width, rows->problem, rows->normed + first, rows->routed + first);
}

static void check_against_reference(const struct problem *p, const struct result *got, int32_t n_rows)
{
    const struct experts_shape *s = &p->params.shape;
    const size_t width = s->hidden_size;
    struct norm_params input = upload_input(p, 0, n_rows);
    device->core->norm(device, &input);
    const struct result normed = download(&input.out, &input);
    for (int32_t row = 0; row < n_rows; row++)
        expect_same_row("residual", row, got->residual + row * width, normed.residual + row * width, width);

    if (s->routes_apart) {
        input.weight = p->params.router_norm;
        device->core->norm(device, &input);
    }
    struct sampled_rows rows = {
        p, normed.out, download(&input.out, &input).out,
        .stride = sampling_stride(n_rows, 32.0 * width * (s->top_k * s->width + s->shared_width))};
    const int32_t n = CEIL_DIV(n_rows, rows.stride);
    rows.out = HOST_ARRAY(struct expected, n * width);
    rows.is_certain = HOST_ARRAY(bool, n);
    parallel_for(expect_sampled_row, &rows, n);
    int32_t n_checked = 0;
    for (int32_t i = 0; i < n; i++) {
        if (!rows.is_certain[i])
            continue;
        n_checked++;
        expect_row("out", i * rows.stride, DTYPE_BF16, got->out + i * rows.stride * width,
                   rows.out + i * width, width);
    }
    CHECK(2 * n_checked > n, "only %d rows of %d have certain routing", n_checked, n);
}

/* The cases */

/* Compares a batch with the reference, and then parts of it, down to single rows, with the batch. */
static void test_experts(const void *argument)
{
    const struct experts_case *c = argument;
    const struct problem p = problem_new(c);
    const int32_t n_rows = c->layer->n_rows;
    const size_t width = p.params.shape.hidden_size;
    const struct result whole = run(&p, 0, n_rows);
    check_against_reference(&p, &whole, n_rows);

    static const int32_t COUNTS[] = {1, 1, 2, 3, 9, 40, 300};
    for (size_t i = 0; i < ARRAY_LEN(COUNTS) && 2 * COUNTS[i] <= n_rows; i++) {
        const size_t mark = memory_mark();
        const int32_t first = random_below(n_rows - COUNTS[i] + 1);
        const struct result part = run(&p, first, COUNTS[i]);
        for (int32_t row = first; row < first + COUNTS[i]; row++) {
            const size_t at = (row - first) * width;
            expect_same_row("out", row, part.out + at, whole.out + row * width, width);
            expect_same_row("residual", row, part.residual + at, whole.residual + row * width, width);
        }
        memory_release(mark);
    }
}

/* A row that has gone wrong must show it, and must not disturb its neighbours. */
static void test_row_of_nan(const void *argument)
{
    const struct experts_case *c = argument;
    const struct problem p = problem_new(c);
    const int32_t counts[] = {2, c->layer->n_rows};
    const size_t width = p.params.shape.hidden_size;
    const struct result sound = run(&p, 0, c->layer->n_rows);
    p.residual[5] = NAN;
    for (size_t i = 0; i < ARRAY_LEN(counts); i++) {
        struct activations out = mix(&p, 0, counts[i]).out;
        const uint16_t *first = from_device(out.data, width * sizeof *first);
        for (size_t column = 0; column < width; column++)
            CHECK(isnan(bf16_to_float(first[column])), "out[0][%zu] hides the NaN", column);
        out.data = (uint16_t *)out.data + out.stride;
        expect_same_row("out", 1, activations_download("out", &out, counts[i] - 1, width), sound.out + width,
                        (counts[i] - 1) * width);
    }
}

/* The limit is low, so that many values reach it. */
#define GPT_OSS .glu = {GLU_CLAMPED, 1.5f}, .has_biases = true
#define GEMMA_4 .glu = {GLU_GELU, 0}, .routes_apart = true

/* A shape is {hidden_size, n_experts, top_k, width, normalises, shared_width}, and then the rest by name. */
static const struct layer_case LAYERS[] = {
    {"plain", SMALL, 20, {256, 8, 3, 128, .normalises = true}, WITH_NAN},
    {"narrow-shared", SMALL, 6, {128, 8, 3, 256, true, 128, .gates_shared = true}, TIED_PAIRS},
    {"wide-shared", SMALL, 6, {128, 12, 4, 128, false, .shared_width = 256}, NO_DELTA},
    {"odd-widths", SMALL, 6, {328, 5, 2, 200, true, 72, .gates_shared = true}, ROW_SCALES | ALL_NARROW},
    {"one-expert-takes-all", SMALL, 150, {128, 4, 1, 128, .normalises = true}, ALL_TIED},
    {"pairs-of-tiles", SMALL, 300, {264, 3, 2, 136, true, 8, .gates_shared = true}, 0},
    {"every-expert", SMALL, 4, {72, 3, 3, 40, .normalises = false}, NORMED_DELTA},
    {"many-experts", SMALL, 4, {128, 140, 10, 16, true, 16, .gates_shared = true}, 0},
    {"long-rows", SMALL, 2, {1096, 3, 2, 24, .normalises = true}, 0},
    {"mixed-formats",
     SMALL,
     6,
     {136, 4, 2, 72, true, .shared_width = 40},
     ALSO(INT4_G128) | ALSO(NVFP4) | REORDERED | BF16_SHARED},
    {"uneven", SMALL, 140, {72, 12, 1, 40, true, .shared_width = 8}, ALSO(INT4_G128) | ALL_TIED},
    {"biases", SMALL, 40, {136, 5, 2, 200, true, GPT_OSS}, ALSO(MXFP4) | WITH_NAN},
    {"routes-apart", SMALL, 6, {72, 5, 2, 704, true, GEMMA_4}, NO_DELTA | ALSO(INT4_G32)},
    {"hidden-2880", SMALL, 2, {2880, 2, 1, 24, true, GPT_OSS}, 0},
    {"width-2880", MEDIUM, 6, {72, 3, 2, 2880, true, GPT_OSS}, ALSO(MXFP4)},
    {"shared-2112", MEDIUM, 6, {72, 3, 2, 704, true, 2112, GEMMA_4}, NO_DELTA | ALSO(INT4_G32)},
    {"most-experts", GPU_ONLY, 700, {256, MAX_EXPERTS / 2 + 1, MAX_TOP_K, 64, .normalises = false}, 0},
    {"qwen3.6", GPU_ONLY, 2100, {2048, 24, 8, 512, true, 512, .gates_shared = true}, 0},
    {"qwen3", GPU_ONLY, 700, {2048, 16, 8, 768, .normalises = true}, TIED_PAIRS},
    {"many-rows",
     GPU_ONLY,
     2100,
     {1024, 8, 4, 512, true, 512, .gates_shared = true},
     ALSO(FP8) | ALSO(INT4_G128) | ALSO(MXFP4)},
    {"gemma4", GPU_ONLY, 700, {2816, 10, 8, 704, true, 2112, GEMMA_4}, ROW_SCALES | NO_DELTA},
    {"gpt-oss", GPU_ONLY, 90, {2880, 5, 4, 2880, true, GPT_OSS}, 0},
};

static void add_layer(const struct layer_case *layer, enum weight_format format, enum dtype in_type)
{
    static struct experts_case cases[ARRAY_LEN(LAYERS) * N_WEIGHT_FORMATS * 2];
    static size_t n_cases;
    for (enum row_kind kind = ROWS_PREFILL; kind <= ROWS_DECODE; kind++) {
        struct experts_case *c = &cases[n_cases++];
        *c = (struct experts_case){layer, format, in_type, kind};
        char name[64];
        snprintf(name, sizeof name, "experts/%s/%s", kind_name(kind), product_name(format, in_type));
        add_case(test_experts, c, layer->size, "%s/%s", name, layer->name);
        if (layer->flags & WITH_NAN)
            add_case(test_row_of_nan, c, SMALL, "%s/%s/row-of-nan", name, layer->name);
    }
}

void add_experts_cases(void)
{
    for (const struct layer_case *layer = LAYERS; layer < LAYERS + ARRAY_LEN(LAYERS); layer++) {
        add_layer(layer, WEIGHTS_BF16, DTYPE_BF16);
        add_layer(layer, WEIGHTS_FP8, DTYPE_FP8);
        for (enum weight_format format = 0; format < N_WEIGHT_FORMATS; format++)
            if (layer->flags & ALSO(BF16) << format)
                add_layer(layer, format, DTYPE_BF16);
    }
}
