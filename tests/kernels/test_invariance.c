/* A sequence's scores, chosen blocks and attention are the same to the bit alone, in any batch, and however
 * its prompt was cut into chunks. Sequence 0 is the one watched. */
#include "kernels/numeric.h"
#include "tests/kernels/scene.h"

enum { MAX_SPANS = 300, LONG_LIMIT = 40000, N_DECODE_ROWS = 7 };

struct invariance_case {
    enum case_size size;
    struct layer layer;
    int32_t n_cached; /* Tokens before the watched ones. */
    int32_t n_rows;   /* Watched prefill rows. The decode rows follow. */
    int32_t n_others, other_length;
};

/* All that one row produced, as floats: each KV head's scores and choice, then out. */
struct trace {
    float *values;
    int32_t width, first_position;
};

static struct trace trace_new(const struct invariance_case *c)
{
    const struct layer *layer = &c->layer;
    const int32_t n_blocks = (c->n_cached + c->n_rows + N_DECODE_ROWS) / PAGE_TOKENS + 1;
    const int32_t width = layer->n_kv_heads * (layer->group * layer->head_dim + 2 * n_blocks);
    return (struct trace){HOST_ARRAY(float, (size_t)(c->n_rows + N_DECODE_ROWS) * width), width, c->n_cached};
}

static void run_step(const struct trace *trace, const struct scene *scene, enum row_kind kind,
                     const struct span *spans, int32_t n_spans)
{
    const struct sparsity *s = &scene->layer.sparsity;
    const int32_t width = scene->n_heads * scene->layer.head_dim;
    const size_t mark = memory_mark();
    struct step step = step_new(scene, kind, spans, n_spans);
    const float *out = s->n_chosen ? step_select_and_attend(&step) : step_prepare_and_attend(&step);
    const uint16_t *scores = s->n_chosen ? step_download_scores(&step) : NULL;
    const int32_t *chosen = s->n_chosen ? step_download_chosen(&step) : NULL;

    for (int32_t row = 0; row < step.batch.n_rows; row++) {
        if (step.seqs[row] != 0)
            continue;
        float *next = trace->values + (size_t)(step.positions[row] - trace->first_position) * trace->width;
        for (int32_t h = 0; scores && chosen && step_is_sparse(&step, row) && h < scene->layer.n_kv_heads;
             h++) {
            const size_t index = (size_t)h * step.batch.n_rows + row;
            for (int32_t b = s->init_blocks; b < step.positions[row] / PAGE_TOKENS - s->local_blocks; b++)
                *next++ = bf16_to_float(scores[index * step.score_stride + b]);
            for (int32_t j = 0; j < s->n_chosen; j++)
                *next++ = chosen[index * s->n_chosen + j];
        }
        memcpy(next, out + (size_t)row * width, width * sizeof *out);
    }
    memory_release(mark);
}

static struct trace run_alone(const struct invariance_case *c, const struct layer *layer,
                              const int32_t *lengths)
{
    const struct trace trace = trace_new(c);
    const struct scene *scene = scene_new(layer, lengths, 1);
    scene_fill(scene, 0, c->n_cached);
    run_step(&trace, scene, ROWS_PREFILL, &(struct span){0, c->n_cached, c->n_rows}, 1);
    for (int32_t position = c->n_cached + c->n_rows; position < lengths[0]; position++)
        run_step(&trace, scene, ROWS_DECODE, &(struct span){0, position, 1}, 1);
    return trace;
}

static struct trace run_batched(const struct invariance_case *c, struct layer layer, const int32_t *lengths)
{
    const struct trace trace = trace_new(c);
    layer.max_len = LONG_LIMIT;
    const struct scene *scene = scene_new(&layer, lengths, 1 + c->n_others);
    for (int32_t seq = 0; seq <= c->n_others; seq++)
        scene_fill(scene, seq, seq == 0 ? c->n_cached : lengths[seq] - 1);

    /* Chunks of 1, 2, 3 ... pages, each behind the ragged last page of another sequence. */
    const int32_t end = c->n_cached + c->n_rows;
    for (int32_t first = c->n_cached, i = 1; first < end; first += i++ * PAGE_TOKENS) {
        const int32_t other = 1 + random_below(c->n_others), n_tokens = lengths[other] - 1;
        const int32_t last_page = (n_tokens - 1) / PAGE_TOKENS * PAGE_TOKENS;
        const struct span spans[] = {{other, last_page, n_tokens - last_page},
                                     {0, first, MIN(end - first, i * PAGE_TOKENS)}};
        run_step(&trace, scene, ROWS_PREFILL, spans, ARRAY_LEN(spans));
    }
    /* One decode step with everybody, one with a few, and the rest as a run in each page. */
    for (int32_t position = end, n_rows; position < lengths[0]; position += n_rows) {
        n_rows = position < end + 2 ? 1 : MIN(lengths[0] - position, PAGE_TOKENS - position % PAGE_TOKENS);
        struct span spans[MAX_SPANS];
        int32_t n = 0;
        for (int32_t seq = position == end ? c->n_others : 1; seq >= 0; seq--)
            spans[n++] =
                seq == 0 ? (struct span){0, position, n_rows} : (struct span){seq, lengths[seq] - 1, 1};
        spans[n++] = (struct span){PADDING, 0, 1};
        run_step(&trace, scene, ROWS_DECODE, spans, n);
    }
    return trace;
}

static void test_invariance(const struct invariance_case *c, enum sparse_order order)
{
    struct layer layer = c->layer;
    layer.order = order;
    int32_t *lengths = HOST_ARRAY(int32_t, 1 + c->n_others);
    lengths[0] = c->n_cached + c->n_rows + N_DECODE_ROWS;
    for (int32_t seq = 1; seq <= c->n_others; seq++)
        lengths[seq] = seq == 1 ? c->other_length : 2 + random_below(MIN(c->other_length, 2000));

    const struct trace alone = run_alone(c, &layer, lengths), batched = run_batched(c, layer, lengths);
    for (size_t row = 0; row < (size_t)c->n_rows + N_DECODE_ROWS; row++)
        expect_same_row(row < (size_t)c->n_rows ? "prefill: (scores, chosen, out) by position"
                                                : "decode: (scores, chosen, out) by position",
                        c->n_cached + row, batched.values + row * alone.width,
                        alone.values + row * alone.width, alone.width);
}

static void test_auto_order(const void *c)
{
    test_invariance(c, SPARSE_ORDER_AUTO);
}

static void test_query_order(const void *c)
{
    test_invariance(c, SPARSE_ORDER_QUERY);
}

static void test_fsa_order(const void *c)
{
    test_invariance(c, SPARSE_ORDER_FSA);
}

static const struct invariance_case cases[] = {
    {SMALL, {6, 1, 256, .rope = true, .qk_norm = true, .n_unrotated = 192}, 64, 70, 2, 200},
    {SMALL, {2, 4, 256, .rope = true, .fp8_out = true, .gated = true, .n_unrotated = 192}, 640, 10, 7, 100},
    {SMALL, {2, 1, 256, .rope = true, .gated = true, .sparsity = {1, 1, 1, 270}}, 256, 68, 2, 330},
    {MEDIUM, {8, 4, 128, .rope = true, .qk_norm = true, .fp8_out = true}, 1024, 70, 20, 3000},
    {MEDIUM, {8, 2, 256, .rope = true, .fp8_out = true, .n_unrotated = 192}, 2048, 220, 20, 5000},
    {MEDIUM, {2, 2, 256, .rope = true, .window = 1000}, 1984, 200, 20, 3000},
    {MEDIUM,
     {12, 1, 256, .rope = true, .n_unrotated = 192, .sparsity = {1, 2, 6, 1100}},
     1024,
     200,
     20,
     3000},
    {SMALL, {3, 1, 64, .rope = true}, 64, 70, 2, 200},
    {SMALL, {2, 1, 64, .rope = true, .sparsity = {1, 1, 1, 270}}, 256, 68, 2, 330},
    {SMALL, {3, 1, 64, .rope = true, .window = 65}, 192, 200, 2, 300},
    {SMALL, {1, 4, 64, .window = 600}, 704, 70, 7, 200},
    {MEDIUM, {7, 2, 128, .rope = true, .fp8_out = true, .window = 1000}, 1984, 420, 20, 5000},
    {GPU_ONLY, {16, 2, 128, .rope = true, .window = 4096}, 16384, 1500, 150, 30000},
    {MEDIUM, {7, 2, 128, .rope = true, .fp8_out = true}, 2048, 220, 20, 5000},
    {MEDIUM, {16, 2, 128, .rope = true, .sparsity = {1, 2, 6, 1100}}, 1024, 400, 20, 5000},
    {MEDIUM, {3, 3, 64, .qk_norm = true, .fp8_out = true, .sparsity = {0, 4, 20, 1600}}, 8192, 255, 40, 3000},
    {SMALL, {2, 4, 64, .rope = true, .kv_format = KV_FP8}, 640, 70, 7, 200},
    {SMALL, {2, 1, 128, .rope = true, .kv_format = KV_FP8, .sparsity = {1, 1, 1, 270}}, 256, 68, 2, 330},
    {SMALL, {3, 4, 64, .rope = true, .window = 128, .sinks = true}, 192, 70, 7, 100},
    {SMALL, {4, 1, 64, .rope = true, .window = 65, .kv_format = KV_FP8}, 192, 200, 2, 300},
    {SMALL, {2, 1, 512, .rope = true, .qk_norm = true, .v_norm = true}, 64, 70, 2, 200},
    {MEDIUM, {4, 2, 128, .rope = true, .fp8_out = true, .kv_format = KV_FP8}, 2048, 220, 20, 5000},
    {GPU_ONLY, {16, 2, 128, .rope = true}, 16384, 1500, 150, 30000},
    {GPU_ONLY, {16, 2, 128, .rope = true, .sparsity = {1, 32, 62, 6144}}, 20480, 1500, 150, 39000},
};

static void add(const char *group, void (*test)(const void *), const struct invariance_case *c)
{
    const struct layer *layer = &c->layer;
    add_case(test, c, c->size, "invariance/%s%s/g%d-d%d-%s%d", layer->kv_format == KV_FP8 ? "fp8-cache/" : "",
             group, layer->group, layer->head_dim, layer->window ? "w" : "len",
             layer->window ? layer->window : c->n_cached + c->n_rows);
}

void add_invariance_cases(void)
{
    for (const struct invariance_case *c = cases; c < cases + ARRAY_LEN(cases); c++) {
        if (!c->layer.sparsity.n_chosen) {
            add(c->layer.window ? "window" : "dense", test_auto_order, c);
            continue;
        }
        add("query", test_query_order, c);
        add("fsa", test_fsa_order, c);
        if (c->size == GPU_ONLY)
            add("auto", test_auto_order, c);
    }
}
