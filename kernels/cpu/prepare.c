/* From the QKV projection to queries and cache pages, or to rotated heads in its place. */
#include "kernels/cpu/pages.h"
#include "kernels/numeric.h"

enum { FINE_STRIDE = PAGE_TOKENS / FINE_PER_PAGE };

struct rotation {
    float cosines[MAX_PAGED_HEAD_DIM / 2], sines[MAX_PAGED_HEAD_DIM / 2];
};

static int count_pairs(const struct prepare_params *p)
{
    return (p->cache.head_dim - p->n_unrotated) / 2;
}

/* NULL without RoPE. */
static const struct rotation *make_rotation(struct rotation *out, const struct prepare_params *p,
                                            int32_t position)
{
    if (!p->inv_freq)
        return NULL;
    for (int i = 0; i < count_pairs(p); i++) {
        const float angle = (float)position * p->inv_freq[i];
        out->cosines[i] = cosf(angle) * p->rope_scale;
        out->sines[i] = sinf(angle) * p->rope_scale;
    }
    return out;
}

static void load_head(const struct cpu_loops *loops, float *x, const struct prepare_params *p, int32_t row,
                      int32_t column, const float *norm, const struct rotation *rotation)
{
    const int head_dim = p->cache.head_dim, n_pairs = count_pairs(p);
    activations_load(loops, x, &p->qkv, row, column, head_dim);
    if (norm) {
        float squares = 0;
        for (int i = 0; i < head_dim; i++)
            squares += x[i] * x[i];
        const float scale = 1 / sqrtf(squares / head_dim + p->norm_eps);
        for (int i = 0; i < head_dim; i++)
            x[i] *= scale * norm[i];
    }
    for (int i = 0; rotation && i < n_pairs; i++) {
        const float first = x[i], second = x[i + n_pairs];
        x[i] = first * rotation->cosines[i] - second * rotation->sines[i];
        x[i + n_pairs] = second * rotation->cosines[i] + first * rotation->sines[i];
    }
}

/* Rounds a key or a value to the half's type, in `codes`, and stores its scale if it has one. */
static void encode_head(const struct cpu_loops *loops, uint16_t *codes, const struct page_half *half,
                        int token, float *x, int head_dim)
{
    loops->narrow(codes, DTYPE_BF16, x, head_dim, 1);
    if (!half->scales)
        return;
    loops->widen(x, codes, DTYPE_BF16, head_dim, 1);
    const float largest = fp8_amax(x, head_dim); /* No code is NaN, so the scale carries one. */
    half->scales[token] = largest / E3M4_MAX;
    loops->narrow(codes, DTYPE_E3M4, x, head_dim, E3M4_MAX / largest);
}

static void append_head(const struct cpu_loops *loops, const struct prepare_params *p, int32_t row,
                        int32_t kv_head, const struct rotation *rotation)
{
    const int32_t position = p->batch.positions[row], head_dim = p->cache.head_dim;
    const int32_t block = position / PAGE_TOKENS, token = position % PAGE_TOKENS;
    const struct head_pages head = head_pages(&p->cache, &p->batch, row, kv_head);
    const struct page_half keys = page_keys(&head, block), values = page_values(&head, block);
    float x[MAX_PAGED_HEAD_DIM];
    uint16_t codes[MAX_PAGED_HEAD_DIM];

    load_head(loops, x, p, row, p->k_column + kv_head * head_dim, p->k_norm, rotation);
    encode_head(loops, codes, &keys, token, x, head_dim);
    for (int i = 0; i < head_dim; i++) {
        if (keys.type == DTYPE_E3M4)
            keys.data[i * PAGE_TOKENS + token] = ((const char *)codes)[i];
        else
            ((uint16_t *)keys.data)[i * PAGE_TOKENS + token] = codes[i];
    }

    load_head(loops, x, p, row, p->v_column + kv_head * head_dim, p->v_norm, NULL);
    encode_head(loops, codes, &values, token, x, head_dim);
    const size_t strip_bytes = STRIP * dtype_size_bytes(values.type);
    for (int i = 0; i < head_dim; i += STRIP)
        memcpy((char *)half_from(&values, i) + token * strip_bytes, (char *)codes + i / STRIP * strip_bytes,
               strip_bytes);
}

static void prepare_row(const struct cpu_loops *loops, const struct prepare_params *p, int32_t row)
{
    const int32_t position = p->batch.positions[row], head_dim = p->cache.head_dim;
    struct rotation angles = {0};
    const struct rotation *rotation = make_rotation(&angles, p, position);

    float x[MAX_PAGED_HEAD_DIM];
    for (int32_t h = 0; h < p->n_heads; h++) {
        load_head(loops, x, p, row, h * head_dim, p->q_norm, rotation);
        loops->narrow((uint16_t *)p->q + ((size_t)row * p->n_heads + h) * head_dim, DTYPE_BF16, x, head_dim,
                      1);
    }
    for (int32_t h = 0; !p->queries_only && h < p->cache.n_kv_heads; h++)
        append_head(loops, p, row, h, rotation);
}

/* Keys lie across the page, so threads that shared one would fight over every cache line. */
static void append_task(const void *context, int64_t index)
{
    const struct job *job = context;
    const struct prepare_params *p = job->params;
    for (int32_t row = index * PAGE_TOKENS; row < MIN((index + 1) * PAGE_TOKENS, p->batch.n_rows); row++)
        prepare_row(job->loops, p, row);
}

/* Stores the mean of the n_tokens keys before position `end`, its elements dst_stride apart. */
static void pool_window(uint16_t *dst, int dst_stride, const struct head_pages *head, int32_t end,
                        int n_tokens)
{
    if (end < n_tokens)
        return;
    const int head_dim = head->cache->head_dim;
    float sums[MAX_PAGED_HEAD_DIM] = {0}, key[MAX_PAGED_HEAD_DIM];
    for (int32_t position = end - n_tokens; position < end; position++) {
        load_cached(key, head, false, position);
        for (int i = 0; i < head_dim; i++)
            sums[i] += key[i];
    }
    for (int i = 0; i < head_dim; i++)
        dst[i * dst_stride] = bf16_from_float(sums[i] / n_tokens);
}

static void windows_task(const void *context, int64_t index)
{
    const struct prepare_params *p = ((const struct job *)context)->params;
    for (int32_t row = index * PAGE_TOKENS; row < MIN((index + 1) * PAGE_TOKENS, p->batch.n_rows); row++) {
        const int32_t position = p->batch.positions[row], block = position / PAGE_TOKENS, end = position + 1;
        if (end % FINE_STRIDE != 0)
            continue;
        for (int32_t h = 0; h < p->cache.n_kv_heads; h++) {
            const struct head_pages head = head_pages(&p->cache, &p->batch, row, h);
            uint16_t *fine = page_fine(&head, block) + position % PAGE_TOKENS / FINE_STRIDE;
            pool_window(fine, FINE_PER_PAGE, &head, end, 2 * FINE_STRIDE);
            if (end % PAGE_TOKENS == 0)
                pool_window(page_coarse(&head, block), 1, &head, end, 2 * PAGE_TOKENS);
        }
    }
}

void cpu_prepare(struct device *device, const struct prepare_params *params)
{
    assert(params->cache.head_dim % STRIP == 0 && params->cache.head_dim <= MAX_PAGED_HEAD_DIM);
    assert(params->qkv.type == DTYPE_BF16 && (params->queries_only || !params->q_norm == !params->k_norm));
    const int64_t n_tasks = CEIL_DIV(params->batch.n_rows, PAGE_TOKENS);
    cpu_run(device, append_task, params, n_tasks);
    if (params->cache.pooled && !params->queries_only)
        cpu_run(device, windows_task, params, n_tasks);
}

static void rotate_task(const void *context, int64_t row)
{
    const struct job *job = context;
    const struct prepare_params *p = job->params;
    struct rotation angles = {0};
    const struct rotation *rotation = make_rotation(&angles, p, p->batch.positions[row]);
    for (int32_t h = 0; h < 2 * p->n_heads; h++) {
        const bool is_key = h >= p->n_heads;
        const int32_t column = (is_key ? p->k_column : 0) + h % p->n_heads * p->cache.head_dim;
        float x[MAX_PAGED_HEAD_DIM];
        load_head(job->loops, x, p, row, column, is_key ? p->k_norm : p->q_norm, rotation);
        activations_store(job->loops, &p->qkv, row, column, x, p->cache.head_dim);
    }
}

void cpu_rotate_heads(struct device *device, const struct rotate_heads_params *params)
{
    assert(params->head_dim == 64 || params->head_dim == 128);
    assert(params->qkv.type == DTYPE_BF16 && !params->q_norm == !params->k_norm);
    const struct prepare_params heads = {
        .cache.head_dim = params->head_dim,
        .batch.positions = params->positions,
        .qkv = params->qkv,
        .k_column = params->k_column,
        .n_heads = params->n_heads,
        .q_norm = params->q_norm,
        .k_norm = params->k_norm,
        .norm_eps = params->norm_eps,
        .inv_freq = params->inv_freq,
        .rope_scale = params->rope_scale,
    };
    cpu_run(device, rotate_task, &heads, params->n_rows);
}
