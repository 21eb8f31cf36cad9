/* Making weights, and looking up their rows. */
#include <assert.h>

#include "kernels/cpu/cpu.h"
#include "kernels/draw.h"

enum { DRAWS_PER_TASK = 1 << 16 };

/* Fills block with a 128 x 128 block of the source, transposed and padded. FP8 to FP8 applies no scale. */
static void load_block(const struct cpu_loops *loops, float block[SCALE_GROUP][SCALE_GROUP],
                       const struct pack_params *p, int32_t first_row, int32_t column, float block_scale)
{
    for (int r = 0; r < SCALE_GROUP; r++) {
        const int32_t row = first_row + r;
        float values[SCALE_GROUP] = {0};
        if (row < p->n_rows) {
            float scale = block_scale * (p->src_row_scales ? p->src_row_scales[row] : 1);
            size_t offset_bytes = ((size_t)row * p->dst.k + column) * dtype_size_bytes(p->src_type);
            loops->widen(values, (const char *)p->src + offset_bytes, p->src_type,
                         MIN(p->dst.k - column, SCALE_GROUP), p->dst.type == DTYPE_FP8 ? 1 : scale);
        }
        for (int c = 0; c < SCALE_GROUP; c++)
            block[c][r] = values[c];
    }
}

static void pack_task(const void *context, int64_t index)
{
    const struct job *job = context;
    const struct pack_params *p = job->params;
    const struct weights *w = &p->dst;
    const int32_t n_groups = CEIL_DIV(w->k, SCALE_GROUP), group = index % n_groups;
    const int32_t src_block = index / n_groups, dst_block = p->dst_block + src_block * p->dst_block_stride;
    const int32_t src_row = src_block * SCALE_GROUP, dst_row = dst_block * SCALE_GROUP;
    assert(dst_row < w->n);

    float block[SCALE_GROUP][SCALE_GROUP], factor = 1, scale = p->src_scales ? p->src_scales[index] : 1;
    load_block(job->loops, block, p, src_row, group * SCALE_GROUP, scale);
    if (w->type == DTYPE_FP8) {
        if (p->src_type != DTYPE_FP8) {
            float amax = fp8_amax((const float *)block, SCALE_GROUP * SCALE_GROUP);
            factor = FP8_MAX / amax;
            scale = amax / FP8_MAX;
        }
        w->scales[(size_t)dst_block * n_groups + group] = scale;
        if (w->row_scales && group == 0)
            for (int r = 0; r < SCALE_GROUP; r++)
                w->row_scales[dst_row + r] =
                    p->src_row_scales && src_row + r < p->n_rows ? p->src_row_scales[src_row + r] : 1;
    }
    for (int r = 0; r < SCALE_GROUP; r += STRIP)
        for (int c = 0; c < SCALE_GROUP; c++)
            job->loops->narrow(weights_at(w, dst_row + r, group * SCALE_GROUP + c), w->type, &block[c][r],
                               STRIP, factor);
}

void cpu_pack(struct device *device, const struct pack_params *params)
{
    assert(params->src_type == DTYPE_FP8 || (!params->src_scales && !params->src_row_scales));
    assert(params->dst.type != DTYPE_FP8 || !params->src_row_scales || params->dst.row_scales);
    cpu_run(device, pack_task, params,
            (int64_t)CEIL_DIV(params->n_rows, SCALE_GROUP) * CEIL_DIV(params->dst.k, SCALE_GROUP));
}

static void fill_random_task(const void *context, int64_t index)
{
    const struct fill_random_params *p = ((const struct job *)context)->params;
    uint16_t *dst = p->dst;
    for (int64_t i = index * DRAWS_PER_TASK; i < MIN((index + 1) * DRAWS_PER_TASK, p->n_values); i++)
        dst[i] = draw_weight(p->seed, i, p->deviation);
}

void cpu_fill_random(struct device *device, const struct fill_random_params *params)
{
    cpu_run(device, fill_random_task, params, CEIL_DIV(params->n_values, DRAWS_PER_TASK));
}

static void embed_task(const void *context, int64_t row)
{
    const struct embed_params *p = ((const struct job *)context)->params;
    const int32_t token = p->tokens[row] < 0 ? p->last_tokens[-1 - p->tokens[row]] : p->tokens[row];
    assert(token >= 0 && token < p->table.n);
    const void *values = weights_at(&p->table, token, 0);
    float *out = p->residual + row * p->table.k;
    for (int32_t i = 0; i < p->table.k; i++) {
        float value = p->table.type == DTYPE_F32   ? ((const float *)values)[i * STRIP]
                      : p->table.type == DTYPE_F16 ? f16_to_float(((const uint16_t *)values)[i * STRIP])
                                                   : bf16_to_float(((const uint16_t *)values)[i * STRIP]);
        out[i] = p->scale * value;
    }
}

void cpu_embed(struct device *device, const struct embed_params *params)
{
    assert(params->table.type != DTYPE_FP8);
    cpu_run(device, embed_task, params, params->n_rows);
}
