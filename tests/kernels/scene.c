#include "tests/kernels/scene.h"

#include <assert.h>

#include "kernels/draw.h"

enum { MAX_WIDTH = 8192, FILL_ROWS = 8192, FINE_STRIDE = PAGE_TOKENS / FINE_PER_PAGE };

static const float NORM_EPS = 1e-2f, ROPE_SCALE = 1.125f; /* Far enough from 0 and 1 to be missed. */

/* Neighbouring keys have a part in common, or their means would all be alike. */
static void random_token(const struct layer *layer, int32_t seq, int32_t position, uint16_t *q, uint16_t *k,
                         uint16_t *v)
{
    const uint64_t stream = draw_key(2 * (uint64_t)seq, position);
    const uint64_t shared = draw_key(2 * (uint64_t)seq + 1, position / 24);
    const int32_t kv_width = layer->n_kv_heads * layer->head_dim;
    for (int32_t i = 0; i < kv_width; i++) {
        k[i] = bf16_from_float(0.8f * normal_at(stream, i) + 0.6f * normal_at(shared, i));
        v[i] = layer->v_is_k ? k[i] : bf16_from_float(normal_at(stream, kv_width + i));
    }
    for (int32_t i = 0; q && i < layer->group * kv_width; i++)
        q[i] = bf16_from_float(layer->sharpness * normal_at(stream, 2 * kv_width + i));
}

static void normalise_head(double *x, const struct scene *scene, const uint16_t *codes, const float *norm)
{
    const int32_t head_dim = scene->layer.head_dim;
    for (int32_t d = 0; d < head_dim; d++)
        x[d] = bf16_to_float(codes[d]);
    if (norm)
        reference_rms_norm(x, norm, head_dim, NORM_EPS, 1);
}

static void transform_head(double *x, const struct scene *scene, const uint16_t *codes, const float *norm,
                           int32_t position)
{
    normalise_head(x, scene, codes, norm);
    if (scene->inv_freq)
        reference_rope(x, scene->inv_freq, scene->layer.head_dim - scene->layer.n_unrotated, position,
                       ROPE_SCALE);
}

struct sequence {
    const struct scene *scene;
    int32_t seq;
};

static void remember_token(const void *context, int64_t position)
{
    const struct sequence *s = context;
    const struct layer *layer = &s->scene->layer;
    uint16_t k[MAX_WIDTH], v[MAX_WIDTH];
    layer->source(layer, s->seq, position, NULL, k, v);
    for (int32_t h = 0, head_dim = layer->head_dim; h < layer->n_kv_heads; h++) {
        const struct head_history *head = &s->scene->history[s->seq * layer->n_kv_heads + h];
        double x[MAX_TESTED_HEAD_DIM];
        transform_head(x, s->scene, k + h * head_dim, s->scene->k_norm, position);
        reference_cached(head->keys + position * head_dim, x, head_dim, layer->kv_format);
        normalise_head(x, s->scene, v + h * head_dim, s->scene->v_norm);
        reference_cached(head->values + position * head_dim, x, head_dim, layer->kv_format);
    }
}

static void remember_windows(const void *context, int64_t index)
{
    const struct head_history *head = &((const struct scene *)context)->history[index];
    reference_windows(head->fine, head, FINE_STRIDE);
    reference_windows(head->coarse, head, PAGE_TOKENS);
}

static void make_history(struct scene *scene)
{
    const int32_t n_kv_heads = scene->layer.n_kv_heads, head_dim = scene->layer.head_dim;
    scene->history = HOST_ARRAY(struct head_history, scene->n_seqs * n_kv_heads);
    for (int32_t seq = 0; seq < scene->n_seqs; seq++) {
        const size_t n = (size_t)scene->lengths[seq] * head_dim;
        for (int32_t h = 0; h < n_kv_heads; h++)
            scene->history[seq * n_kv_heads + h] = (struct head_history){HOST_ARRAY(float, n),
                                                                         HOST_ARRAY(float, n),
                                                                         HOST_ARRAY(float, n / FINE_STRIDE),
                                                                         HOST_ARRAY(float, n / PAGE_TOKENS),
                                                                         scene->lengths[seq],
                                                                         head_dim};
        parallel_for(remember_token, &(struct sequence){scene, seq}, scene->lengths[seq]);
    }
    if (scene->layer.sparsity.n_chosen)
        parallel_for(remember_windows, scene, scene->n_seqs * n_kv_heads);
}

static void make_cache(struct scene *scene)
{
    const struct layer *layer = &scene->layer;
    int32_t n_pages = 4 + layer->n_spare_pages, max_len = layer->max_len;
    for (int32_t seq = 0; seq < scene->n_seqs; seq++) {
        n_pages += CEIL_DIV(scene->lengths[seq], PAGE_TOKENS);
        max_len = MAX(max_len, scene->lengths[seq]);
    }
    const int32_t n_slots = scene->n_seqs + 3, stride = CEIL_DIV(max_len, PAGE_TOKENS) + 1;
    const int32_t *next_page = random_permutation(n_pages);
    scene->n_pages = n_pages;
    scene->slots = random_permutation(n_slots);
    int32_t *table = HOST_ARRAY(int32_t, n_slots * stride);
    for (int32_t i = 0; i < n_slots * stride; i++)
        table[i] = INT32_MAX; /* Following it would fault. */
    for (int32_t seq = 0; seq <= scene->n_seqs; seq++)
        for (int32_t i = 0; i < (seq < scene->n_seqs ? CEIL_DIV(scene->lengths[seq], PAGE_TOKENS) : 1); i++)
            table[scene->slots[seq] * stride + i] = *next_page++;

    scene->page_table = table;
    scene->n_slots = n_slots;
    scene->poisoned_page = *next_page;

    scene->prepare.batch.page_table = to_device("page_table", table, n_slots * stride * sizeof *table);
    scene->prepare.batch.page_table_stride = stride;
    struct kv_cache *cache = &scene->prepare.cache;
    *cache = (struct kv_cache){
        .n_kv_heads = layer->n_kv_heads, .head_dim = layer->head_dim, .format = layer->kv_format};
    cache->kv =
        device_new("kv", n_pages * kv_page_size_bytes(cache->format, layer->n_kv_heads, layer->head_dim));
    if (layer->sparsity.n_chosen)
        cache->pooled =
            device_new("pooled", n_pages * pooled_page_size_bytes(layer->n_kv_heads, layer->head_dim));
}

static float *draw_weights(uint64_t stream, int32_t n, float mean, float deviation)
{
    float *weights = HOST_ARRAY(float, n);
    for (int32_t i = 0; i < n; i++)
        weights[i] = mean + deviation * normal_at(stream, i);
    return weights;
}

struct scene *scene_new(const struct layer *layer, const int32_t *lengths, int32_t n_seqs)
{
    const int32_t head_dim = layer->head_dim, n_heads = layer->group * layer->n_kv_heads;
    assert(n_heads * head_dim <= MAX_WIDTH);
    const struct attention_shape shape = {n_heads,       layer->n_kv_heads,  head_dim,    layer->kv_format,
                                          layer->window, layer->n_unrotated, layer->sinks};
    struct error err;
    if (device->attention->supports(device, &shape, &err) < 0) {
        CHECK(layer->group > MAX_GQA_GROUP || head_dim == 512, "%s", err.message);
        skip_case("the device has no kernels for this layer");
    }
    struct scene *scene = HOST_ARRAY(struct scene, 1);
    *scene = (struct scene){.layer = *layer, .n_heads = n_heads, .n_seqs = n_seqs, .lengths = lengths};
    scene->layer.source = layer->source ? layer->source : random_token;
    scene->layer.sharpness = layer->sharpness != 0 ? layer->sharpness : 1;
    scene->q_norm = layer->qk_norm ? draw_weights(1, head_dim, 1, 0.25f) : NULL;
    scene->k_norm = layer->qk_norm ? draw_weights(2, head_dim, 1, 0.25f) : NULL;
    scene->v_norm = layer->v_norm ? draw_weights(3, head_dim, 1, 0.25f) : NULL;
    scene->sinks = layer->sinks ? draw_weights(4, n_heads, 5, 2) : NULL; /* As heavy as hundreds of keys. */
    const int32_t n_pairs = (head_dim - layer->n_unrotated) / 2;
    if (layer->rope) {
        scene->inv_freq = HOST_ARRAY(float, n_pairs);
        for (int32_t i = 0; i < n_pairs; i++)
            scene->inv_freq[i] = powf(10000, -1.0f * i / n_pairs);
    }
    const int32_t k_column = n_heads * head_dim + 64; /* With gaps, which hold poison. */
    scene->prepare = (struct prepare_params){
        .k_column = k_column,
        .v_column = layer->v_is_k ? k_column : k_column + layer->n_kv_heads * head_dim + 64,
        .n_heads = n_heads,
        .q_norm = to_device("q_norm", scene->q_norm, head_dim * sizeof(float)),
        .k_norm = to_device("k_norm", scene->k_norm, head_dim * sizeof(float)),
        .norm_eps = NORM_EPS,
        .inv_freq = to_device("inv_freq", scene->inv_freq, n_pairs * sizeof(float)),
        .rope_scale = layer->rope ? ROPE_SCALE : 1,
        .n_unrotated = layer->n_unrotated,
        .v_norm = to_device("v_norm", scene->v_norm, head_dim * sizeof(float)),
    };
    make_cache(scene);
    make_history(scene);
    return scene;
}

void scene_fill(const struct scene *scene, int32_t seq, int32_t n_tokens)
{
    struct scene narrow = *scene; /* Nobody reads these rows' queries, so make as few as can be. */
    narrow.layer.group = 1;
    narrow.layer.shares_pages = false;
    narrow.n_heads = narrow.prepare.n_heads = scene->layer.n_kv_heads;
    narrow.prepare.k_column = narrow.n_heads * scene->layer.head_dim;
    narrow.prepare.v_column = 2 * narrow.prepare.k_column;
    for (int32_t first = 0; first < n_tokens; first += FILL_ROWS) {
        const size_t mark = memory_mark();
        struct step step =
            step_new(&narrow, ROWS_PREFILL, &(struct span){seq, first, MIN(n_tokens - first, FILL_ROWS)}, 1);
        step_prepare(&step);
        memory_release(mark);
    }
}

/* The page table once the pages behind the spans' windows have been freed. Their entries, by turns, would fault
 * or lead to NaN. */
static const int32_t *free_pages_behind_windows(const struct scene *scene, const struct span *spans,
                                                int32_t n_spans)
{
    const size_t stride = scene->prepare.batch.page_table_stride,
                 size_bytes = scene->n_slots * stride * sizeof(int32_t);
    int32_t *table = memcpy(host_new(size_bytes), scene->page_table, size_bytes);
    for (const struct span *span = spans; span < spans + n_spans; span++)
        for (int32_t block = 0; block < (span->first - scene->layer.window + 1) / PAGE_TOKENS; block++)
            table[scene->slots[span->seq] * stride + block] =
                (span->seq + block) % 2 ? INT32_MAX : scene->poisoned_page;
    return to_device("page_table", table, size_bytes);
}

struct step step_new(const struct scene *scene, enum row_kind kind, const struct span *spans, int32_t n_spans)
{
    struct step step = {.scene = scene, .batch = scene->prepare.batch};
    struct batch *batch = &step.batch;
    batch->kind = kind;
    batch->max_len = scene->layer.max_len;
    for (const struct span *span = spans; span < spans + n_spans; span++) {
        assert(span->first % PAGE_TOKENS <= (kind == ROWS_DECODE ? PAGE_TOKENS - span->n_rows : 0));
        batch->n_rows += span->n_rows;
        batch->max_len = MAX(batch->max_len, span->first + span->n_rows);
    }
    if (scene->layer.window)
        batch->page_table = free_pages_behind_windows(scene, spans, n_spans);
    step.score_stride = ROUND_UP(CEIL_DIV(batch->max_len, PAGE_TOKENS), 64);

    const size_t n_seqs = batch->n_seqs = kind == ROWS_DECODE ? batch->n_rows : n_spans;
    const size_t n_words = 3 * n_seqs + 1 + 2 * (size_t)batch->n_rows;
    int32_t *cu_seqlens = HOST_ARRAY(int32_t, n_words), *cache_lens = cu_seqlens + n_seqs + 1;
    int32_t *slots = cache_lens + n_seqs, *row_slots = slots + n_seqs;
    struct decode_run *runs = HOST_ARRAY(struct decode_run, batch->n_rows);
    step.positions = row_slots + batch->n_rows;
    step.seqs = HOST_ARRAY(int32_t, batch->n_rows);
    for (int32_t s = 0, seq = -1, row = 0; s < n_spans; s++) {
        for (int32_t i = 0; i < spans[s].n_rows; i++, row++) {
            row_slots[row] = scene->slots[spans[s].seq == PADDING ? scene->n_seqs : spans[s].seq];
            step.positions[row] = spans[s].first + i;
            step.seqs[row] = spans[s].seq;
            runs[row] = (struct decode_run){row - i, spans[s].n_rows, 0, 0};
            if (i == 0 || kind == ROWS_DECODE) {
                cache_lens[++seq] = step.positions[row];
                slots[seq] = row_slots[row];
            }
            cu_seqlens[seq + 1] = row + 1;
        }
    }
    if (kind == ROWS_DECODE && batch->n_rows > n_spans)
        batch->runs = to_device("runs", runs, batch->n_rows * sizeof *runs);
    const int32_t *words = to_device("the batch", cu_seqlens, n_words * sizeof *words);
    batch->cu_seqlens = words;
    batch->cache_lens = words + (cache_lens - cu_seqlens);
    batch->slots = words + (slots - cu_seqlens);
    batch->row_slots = words + (row_slots - cu_seqlens);
    batch->positions = words + (step.positions - cu_seqlens);
    return step;
}

bool step_is_sparse(const struct step *step, int32_t row)
{
    const struct sparsity *sparsity = &step->scene->layer.sparsity;
    return sparsity->n_chosen && step->positions[row] >= sparsity->first_sparse;
}

struct projections {
    const struct step *step;
    uint16_t *codes;
    int32_t stride;
};

static void project_row(const void *context, int64_t row)
{
    const struct projections *qkv = context;
    const struct scene *scene = qkv->step->scene;
    uint16_t *codes = memset(qkv->codes + row * qkv->stride, POISON, qkv->stride * sizeof *codes);
    scene->layer.source(&scene->layer, qkv->step->seqs[row], qkv->step->positions[row], codes,
                        codes + scene->prepare.k_column, codes + scene->prepare.v_column);
}

static struct prepare_params prepare_params_of(struct step *step)
{
    const struct scene *scene = step->scene;
    const size_t n_rows = step->batch.n_rows, head_dim = scene->layer.head_dim;
    struct prepare_params params = scene->prepare;
    const int32_t stride = ROUND_UP(params.v_column + scene->layer.n_kv_heads * head_dim, ROW_ALIGN);
    const struct projections qkv = {step, HOST_ARRAY(uint16_t, n_rows * stride), stride};
    parallel_for(project_row, &qkv, step->batch.n_rows);

    params.qkv = (struct activations){.data = to_device("qkv", qkv.codes, n_rows * stride * sizeof(uint16_t)),
                                      .type = DTYPE_BF16,
                                      .stride = stride};
    const size_t q_bytes = n_rows * scene->n_heads * head_dim * sizeof(uint16_t);
    params.batch = step->batch;
    if (scene->layer.shares_pages) {
        params.q = device_new("the owner's q", q_bytes);
        device->attention->prepare(device, &params);
        params.k_column = params.v_column = 0; /* Appending would now cache queries. */
        params.k_norm = params.v_norm = NULL;
        params.queries_only = true;
    }
    params.q = step->q = device_new("q", q_bytes);
    return params;
}

void step_prepare(struct step *step)
{
    const struct prepare_params params = prepare_params_of(step);
    device->attention->prepare(device, &params);
}

void step_expect_queries(struct expected *q, const struct step *step, int32_t row)
{
    const struct scene *scene = step->scene;
    uint16_t codes[MAX_WIDTH], k[MAX_WIDTH], v[MAX_WIDTH];
    scene->layer.source(&scene->layer, step->seqs[row], step->positions[row], codes, k, v);
    for (int32_t h = 0, head_dim = scene->layer.head_dim; h < scene->n_heads; h++) {
        double x[MAX_TESTED_HEAD_DIM];
        transform_head(x, scene, codes + h * head_dim, scene->q_norm, step->positions[row]);
        for (int32_t d = 0; d < head_dim; d++)
            q[h * head_dim + d] = (struct expected){x[d], 3e-5};
    }
}

/* The tightest limits that cover the step. */
static struct attention_limits limits_of(const struct step *step)
{
    const struct layer *layer = &step->scene->layer;
    return (struct attention_limits){
        .max_prefill_rows = step->batch.kind == ROWS_PREFILL ? step->batch.n_rows : 1,
        .max_decode_rows = step->batch.kind == ROWS_DECODE ? step->batch.n_rows : 1,
        .max_len = step->batch.max_len,
        .n_heads = step->scene->n_heads,
        .n_kv_heads = layer->n_kv_heads,
        .head_dim = layer->head_dim,
        .n_chosen = layer->sparsity.n_chosen,
        .order = layer->order,
        .kv_format = layer->kv_format,
        .window = layer->window,
    };
}

static size_t scores_bytes(const struct step *step)
{
    return (size_t)step->scene->layer.n_kv_heads * step->batch.n_rows * step->score_stride * sizeof(uint16_t);
}

static size_t chosen_bytes(const struct step *step)
{
    const struct layer *layer = &step->scene->layer;
    return (size_t)layer->n_kv_heads * step->batch.n_rows * layer->sparsity.n_chosen * sizeof(int32_t);
}

static struct score_blocks_params score_params_of(struct step *step)
{
    const struct attention_limits limits = limits_of(step);
    step->scores = device_new("scores", scores_bytes(step));
    return (struct score_blocks_params){
        .scores = step->scores,
        .score_stride = step->score_stride,
        .q = step->q,
        .cache = step->scene->prepare.cache,
        .batch = step->batch,
        .sparsity = step->scene->layer.sparsity,
        .n_heads = step->scene->n_heads,
        .workspace = device_new("score_blocks' workspace", device->infllm->workspace_bytes(&limits)),
    };
}

void step_score_blocks(struct step *step)
{
    const struct score_blocks_params params = score_params_of(step);
    device->infllm->score_blocks(device, &params);
}

static struct top_blocks_params top_params_of(struct step *step)
{
    const struct layer *layer = &step->scene->layer;
    step->chosen = device_new("chosen", chosen_bytes(step));
    return (struct top_blocks_params){step->chosen, step->scores,    step->score_stride,
                                      step->batch,  layer->sparsity, layer->n_kv_heads};
}

void step_top_blocks(struct step *step)
{
    const struct top_blocks_params params = top_params_of(step);
    device->infllm->top_blocks(device, &params);
}

float step_gate(const struct step *step, int32_t row, int32_t column)
{
    const uint64_t stream = draw_key(~(uint64_t)step->seqs[row], step->positions[row]);
    return bf16_to_float(bf16_from_float(2 * normal_at(stream, column)));
}

static struct activations upload_gates(const struct step *step, int32_t width)
{
    float *gates = HOST_ARRAY(float, (size_t)step->batch.n_rows *width);
    for (int32_t row = 0; row < step->batch.n_rows; row++)
        for (int32_t column = 0; column < width; column++)
            gates[(size_t)row * width + column] = step_gate(step, row, column);
    return activations_upload("gates", DTYPE_BF16, gates, step->batch.n_rows, width);
}

static struct attend_params attend_params_of(const struct step *step)
{
    const struct layer *layer = &step->scene->layer;
    const struct attention_limits limits = limits_of(step);
    const int32_t width = step->scene->n_heads * layer->head_dim;
    return (struct attend_params){
        .out = activations_new("out", layer->fp8_out ? DTYPE_FP8 : DTYPE_BF16, step->batch.n_rows, width),
        .q = step->q,
        .cache = step->scene->prepare.cache,
        .batch = step->batch,
        .n_heads = step->scene->n_heads,
        .window = layer->window,
        .chosen = step->chosen,
        .sparsity = layer->sparsity,
        .order = layer->order,
        .workspace = device_new("attend's workspace", device->attention->workspace_bytes(&limits)),
        .gates = layer->gated ? upload_gates(step, width) : (struct activations){0},
        .sinks = to_device("sinks", step->scene->sinks, step->scene->n_heads * sizeof(float)),
    };
}

static float *download_out(const struct attend_params *p)
{
    return activations_download("out", &p->out, p->batch.n_rows, p->n_heads * p->cache.head_dim);
}

float *step_attend(const struct step *step)
{
    const struct attend_params params = attend_params_of(step);
    device->attention->attend(device, &params);
    return download_out(&params);
}

float *step_prepare_and_attend(struct step *step)
{
    struct prepare_and_attend_params params = {.prepare = prepare_params_of(step)};
    params.attend = attend_params_of(step);
    device->attention->prepare_and_attend(device, &params);
    return download_out(&params.attend);
}

float *step_select_and_attend(struct step *step)
{
    struct select_and_attend_params params = {.prepare = prepare_params_of(step)};
    params.score = score_params_of(step);
    params.top = top_params_of(step);
    params.attend = attend_params_of(step);
    device->infllm->select_and_attend(device, &params);
    return download_out(&params.attend);
}

uint16_t *step_download_scores(const struct step *step)
{
    return from_device(step->scores, scores_bytes(step));
}

int32_t *step_download_chosen(const struct step *step)
{
    return from_device(step->chosen, chosen_bytes(step));
}
