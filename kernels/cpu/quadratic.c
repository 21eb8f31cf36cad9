/* The two fp32 attentions that visit every key: BDH's fused_state_aligned, and plain softmax.
 * A task is 64 queries of one head. It takes 64 keys at a time, and sums into the outputs themselves. */
#include "kernels/cpu/matrix.h"

struct queries {
    const struct cpu_loops *loops;
    int n_rows;
    int32_t key_dim, value_dim;
    const float *q[PAGE_TOKENS];
    float *out[PAGE_TOKENS];
    float divisors[PAGE_TOKENS];
    CACHE_ALIGNED float scores[PAGE_TOKENS][MAX_DEPTH];
};

static void add_query(struct queries *t, const float *q, float *out)
{
    t->q[t->n_rows] = q;
    t->out[t->n_rows++] = memset(out, 0, t->value_dim * sizeof *out);
}

static void make_scores(struct queries *t, const float *keys, size_t stride, int n_keys)
{
    memset(t->scores, 0, t->n_rows * sizeof t->scores[0]);
    add_product(t->loops, t->scores, t->q, t->n_rows,
                (struct right_side){keys, 1, stride, t->key_dim, n_keys});
}

static void add_values(struct queries *t, const float *values, size_t stride, int n_keys)
{
    const float *weights[PAGE_TOKENS];
    for (int r = 0; r < t->n_rows; r++)
        weights[r] = t->scores[r];
    for (int32_t first = 0; first < t->value_dim; first += STRIP) {
        const int n_columns = MIN(t->value_dim - first, STRIP);
        CACHE_ALIGNED float sums[PAGE_TOKENS][MAX_DEPTH];
        memset(sums, 0, t->n_rows * sizeof sums[0]);
        add_product(t->loops, sums, weights, t->n_rows,
                    (struct right_side){values + first, stride, 1, n_keys, n_columns});
        for (int r = 0; r < t->n_rows; r++)
            for (int i = 0; i < n_columns; i++)
                t->out[r][first + i] += sums[r][i];
    }
}

static void scale_row(struct queries *t, int row, float factor)
{
    for (int32_t i = 0; i < t->value_dim; i++)
        t->out[row][i] *= factor;
}

static void softmax_task(const void *context, int64_t index)
{
    const struct job *job = context;
    const struct full_softmax_params *p = job->params;
    const size_t dim = p->head_dim;
    const float scale = 1 / sqrtf(dim);
    struct queries t = {.loops = job->loops, .key_dim = p->head_dim, .value_dim = p->head_dim};
    float peaks[PAGE_TOKENS];
    for (int64_t row = index * PAGE_TOKENS; row < p->n_tokens && t.n_rows < PAGE_TOKENS; row++) {
        peaks[t.n_rows] = -INFINITY;
        add_query(&t, p->q + row * dim, p->out + row * dim);
    }
    for (int32_t first = 0; first < p->n_tokens; first += STRIP) {
        const int n_keys = MIN(p->n_tokens - first, STRIP);
        make_scores(&t, p->k + first * dim, dim, n_keys);
        for (int r = 0; r < t.n_rows; r++) {
            for (int j = 0; j < STRIP; j++)
                t.scores[r][j] = j < n_keys ? t.scores[r][j] * scale : -INFINITY;
            const float top = t.loops->largest(t.scores[r], STRIP);
            if (top > peaks[r]) {
                const float decay = expf(peaks[r] - top);
                scale_row(&t, r, decay);
                t.divisors[r] *= decay;
                peaks[r] = top;
            }
            t.divisors[r] += t.loops->exponentiate(t.scores[r], STRIP, peaks[r]);
        }
        add_values(&t, p->v + first * dim, dim, n_keys);
    }
    for (int r = 0; r < t.n_rows; r++)
        scale_row(&t, r, 1 / t.divisors[r]);
}

void cpu_full_softmax(struct device *device, const struct full_softmax_params *params)
{
    cpu_run(device, softmax_task, params, CEIL_DIV(params->n_tokens, PAGE_TOKENS));
}

static int32_t key_dim(const struct state_aligned_params *p)
{
    return rotated_dim(p->latents.rotation, p->latents.dim);
}

static size_t token_floats(const struct state_aligned_params *p)
{
    return aligned_token_floats(p->latents.n_heads, key_dim(p), p->value_dim);
}

/* A token of this row's sequence. */
static float *token_at(const struct state_aligned_params *p, int32_t row, int32_t position)
{
    const int32_t *pages = p->batch.page_table + (size_t)p->batch.row_slots[row] * p->batch.page_table_stride;
    return p->pages +
           ((size_t)pages[position / PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS) * token_floats(p);
}

static void append_task(const void *context, int64_t row)
{
    const struct state_aligned_params *p = ((const struct job *)context)->params;
    const int32_t position = p->batch.positions[row];
    float *token = token_at(p, row, position);
    rotate_latent_row((struct heads){.data = token, .head_stride = key_dim(p)}, &p->latents, row, position);
    memcpy(token + token_floats(p) - p->value_dim, p->values + row * p->value_dim,
           p->value_dim * sizeof(float));
}

/* There is a task for each row and head, and the first row of a page takes the others along. */
static void aligned_task(const void *context, int64_t index)
{
    const struct job *job = context;
    const struct state_aligned_params *p = job->params;
    const int32_t row = index / p->latents.n_heads, head = index % p->latents.n_heads;
    const int32_t position = p->batch.positions[row];
    if (p->batch.kind == ROWS_PREFILL && position % PAGE_TOKENS != 0)
        return;
    struct queries t = {.loops = job->loops, .key_dim = key_dim(p), .value_dim = p->value_dim};
    do
        add_query(&t, token_at(p, row, position + t.n_rows) + head * t.key_dim,
                  floats_at(&p->out, row + t.n_rows, head));
    while (p->batch.kind == ROWS_PREFILL && row + t.n_rows < p->batch.n_rows &&
           p->batch.positions[row + t.n_rows] % PAGE_TOKENS != 0);

    const int32_t last = position + t.n_rows - 1;
    const size_t stride = token_floats(p);
    const float slope = p->slopes ? p->slopes[head] : 0;
    for (int32_t first = 0; first < last; first += PAGE_TOKENS) {
        const int n_keys = MIN(last - first, PAGE_TOKENS);
        bool is_seen = false;
        for (int r = 0; r < t.n_rows && !is_seen; r++)
            is_seen = pattern_has_keys(p->pattern, position + r, first, first + n_keys - 1);
        if (!is_seen)
            continue;
        const float *page = token_at(p, row, first);
        make_scores(&t, page + head * t.key_dim, stride, n_keys);
        for (int r = 0; r < t.n_rows; r++) {
            for (int32_t j = first; j < first + n_keys; j++) {
                const bool seen = j < position + r && pattern_has_keys(p->pattern, position + r, j, j);
                float *score = &t.scores[r][j - first];
                *score = seen ? *score + slope * (float)(j - position - r) : 0;
                t.divisors[r] += fabsf(*score);
            }
        }
        add_values(&t, page + stride - p->value_dim, stride, n_keys);
    }
    for (int r = 0; r < t.n_rows; r++)
        scale_row(&t, r, 1 / (t.divisors[r] + ALIGNED_EPS));
}

void cpu_fused_state_aligned(struct device *device, const struct state_aligned_params *params)
{
    cpu_run(device, append_task, params, params->batch.n_rows);
    cpu_run(device, aligned_task, params, (int64_t)params->batch.n_rows * params->latents.n_heads);
}
