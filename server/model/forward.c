/* The forward pass of a pre-norm decoder with SwiGLU, which every family but BDH is, and the memory of all.
 */
#include <assert.h>
#include <errno.h>

#include "base/arena.h"
#include "server/model/internal.h"

/* Memory */

static const struct backend *backend_of(const struct attention_layer *layer)
{
    return backends[layer->config.backend];
}

static struct activations take_rows(struct arena *arena, int32_t n_rows, int32_t width, enum dtype type)
{
    int32_t stride = ROUND_UP(width, SCALE_GROUP);
    void *data = arena_take(arena, (size_t)n_rows * stride * dtype_size_bytes(type));
    return (struct activations){.data = data, .type = type, .stride = stride};
}

/* Rows for a GEMM to read, in whole tiles and in either type. */
static struct activations take_inputs(struct arena *arena, int32_t n_rows, int32_t width)
{
    n_rows = ROUND_UP(n_rows, SCALE_GROUP);
    struct activations rows = take_rows(arena, n_rows, width, DTYPE_BF16);
    rows.scale_stride = n_rows;
    rows.scales = arena_take(arena, (size_t)n_rows * CEIL_DIV(width, SCALE_GROUP) * sizeof(float));
    return rows;
}

static size_t workspace_bytes(const struct model *model, const struct batch_limits limits)
{
    size_t max_bytes = 0;
    for (int32_t i = 0; i < model->config.n_layers; i++) {
        const struct attention_layer *layer = &model->attention[i];
        if (!backend_of(layer)->workspace_bytes)
            continue;
        size_t size_bytes = backend_of(layer)->workspace_bytes(model->device, &layer->config, &limits);
        max_bytes = MAX(max_bytes, size_bytes);
    }
    return max_bytes;
}

static void take_decoder_buffers(struct pass_buffers *out, struct arena *arena, const struct model *model,
                                 int32_t n_rows, int32_t n_logit_rows)
{
    const struct model_config *config = &model->config;
    const struct layer_weights *layers = model->weights.layers;
    int32_t qkv_width = 0, gate_width = 0;
    for (const struct layer_weights *layer = layers; layer < layers + config->n_layers; layer++) {
        qkv_width = MAX(qkv_width, layer->qkv.w.n);
        gate_width = layer->gates_output ? layer->o.w.k : gate_width;
    }
    out->normed = take_inputs(arena, MAX(n_rows, n_logit_rows), config->hidden_size);
    out->qkv = take_rows(arena, n_rows, qkv_width, DTYPE_BF16);
    out->ungated = take_rows(arena, n_rows, gate_width, DTYPE_BF16);
    out->attended = take_inputs(arena, n_rows, layers->o.w.k);
    out->gated = take_inputs(arena, n_rows, config->intermediate_size);
    out->delta = take_rows(arena, n_rows, config->hidden_size, DTYPE_BF16);
}

static struct pass_buffers take_buffers(struct arena *arena, const struct model *model,
                                        const struct model_limits *limits)
{
    const struct model_config *config = &model->config;
    int32_t n_rows = MAX(limits->max_prefill_rows, limits->max_decode_rows);
    struct pass_buffers buffers = {0};
    buffers.residual = arena_take(arena, (size_t)n_rows * config->hidden_size * sizeof(float));
    if (config->is_bdh)
        buffers.bdh = bdh_take_buffers(arena, config, n_rows);
    else
        take_decoder_buffers(&buffers, arena, model, n_rows, limits->max_logit_rows);
    buffers.logits = take_rows(arena, limits->max_logit_rows, config->info.vocab_size, DTYPE_F32);
    buffers.chosen = arena_take(arena, (size_t)limits->max_prefill_rows * config->attention.n_kv_heads *
                                           config->info.selection.n_chosen * sizeof(int32_t));
    buffers.kept_chosen = arena_take(arena, model_chosen_size_bytes(model, limits->max_decode_rows));
    buffers.workspace = arena_take(arena, workspace_bytes(model, batch_limits(limits)));
    return buffers;
}

static size_t page_size_bytes(const struct attention_layer *layer)
{
    return backend_of(layer)->page_size_bytes ? backend_of(layer)->page_size_bytes(&layer->config) : 0;
}

static size_t state_size_bytes(const struct attention_layer *layer)
{
    return backend_of(layer)->state_size_bytes ? backend_of(layer)->state_size_bytes(&layer->config) : 0;
}

static void take_cache(struct arena *arena, struct attention_layer *layer, int32_t n_slots, int32_t n_pages)
{
    layer->n_pages = n_pages;
    layer->pages = arena_take(arena, n_pages * page_size_bytes(layer));
    layer->state = arena_take(arena, n_slots * state_size_bytes(layer));
}

size_t model_page_size_bytes(const struct model *model)
{
    size_t size_bytes = 0;
    for (int32_t i = 0; i < model->config.n_layers; i++)
        size_bytes += page_size_bytes(&model->attention[i]);
    return size_bytes;
}

size_t model_state_size_bytes(const struct model *model)
{
    size_t size_bytes = 0;
    for (int32_t i = 0; i < model->config.n_layers; i++)
        size_bytes += state_size_bytes(&model->attention[i]);
    return size_bytes;
}

size_t model_chosen_size_bytes(const struct model *model, int32_t n_rows)
{
    const struct block_selection *selection = &model->config.info.selection;
    return (size_t)selection->n_lists * n_rows * selection->n_chosen * sizeof(int32_t);
}

const int32_t *model_chosen(const struct model *model)
{
    return model->buffers.kept_chosen;
}

void model_copy_state(struct model *model, int32_t to_slot, int32_t from_slot)
{
    assert(MAX(to_slot, from_slot) < model->limits.n_slots);
    for (int32_t i = 0; i < model->config.n_layers; i++) {
        char *state = model->attention[i].state;
        size_t size_bytes = state_size_bytes(&model->attention[i]);
        if (size_bytes > 0)
            model->device->ops->copy(model->device, state + to_slot * size_bytes,
                                     state + from_slot * size_bytes, size_bytes);
    }
}

size_t model_activations_size_bytes(const struct model *model, const struct model_limits *limits)
{
    struct arena arena = {0};
    take_buffers(&arena, model, limits);
    for (int32_t i = 0; i < model->config.n_layers; i++) {
        struct attention_layer layer = model->attention[i];
        take_cache(&arena, &layer, limits->n_slots, 0);
        arena_take(&arena, ARENA_ALIGN_BYTES); /* The most that aligning its pages can cost. */
    }
    return arena.used_bytes;
}

int model_reserve(struct model *model, const struct model_limits *limits, int32_t n_pages, struct error *err)
{
    struct device *device = model->device;
    size_t activations_bytes = model_activations_size_bytes(model, limits), pages_bytes;
    bool overflows = __builtin_mul_overflow(model_page_size_bytes(model), n_pages, &pages_bytes) ||
                     pages_bytes > SIZE_MAX - activations_bytes;
    device->ops->free(device, model->memory);
    model->memory = overflows ? NULL : device->ops->alloc(device, activations_bytes + pages_bytes);
    if (!model->memory)
        return error_set(err, ENOMEM, "%s has no room for %.1f GiB of activations and %.1f GiB of KV cache",
                         device->name, activations_bytes / 0x1p30,
                         model_page_size_bytes(model) / 0x1p30 * n_pages);

    struct arena arena = {.memory = model->memory};
    model->limits = *limits;
    model->buffers = take_buffers(&arena, model, limits);
    for (int32_t i = 0; i < model->config.n_layers; i++)
        take_cache(&arena, &model->attention[i], limits->n_slots, n_pages);
    assert(arena.used_bytes <= activations_bytes + pages_bytes);
    return 0;
}

/* Passes */

/* A buffer in the type that this projection reads. */
static struct activations input_of(const struct linear *linear, struct activations buffer)
{
    buffer.type = linear->in_type;
    return buffer;
}

/* Adds the sublayer before to the residual, and normalises the sum. */
static struct norm_params add_and_norm(const struct model *model, const float *weight, int32_t n_rows)
{
    return (struct norm_params){
        .out = model->buffers.normed,
        .residual = model->buffers.residual,
        .delta = model->buffers.delta,
        .weight = weight,
        .n_rows = n_rows,
        .width = model->config.hidden_size,
        .delta_scale = model->config.residual_scale,
        .out_scale = 1,
        .eps = model->config.norm_eps,
    };
}

static void project(struct device *device, const struct batch *batch, const struct linear *linear,
                    enum gemm_epilogue epilogue, struct activations in, struct activations out)
{
    const struct gemm_params gemm = {
        .out = out,
        .in = input_of(linear, in),
        .w = linear->w,
        .bias = linear->bias,
        .n_rows = batch->n_rows,
        .kind = batch->kind,
        .epilogue = epilogue,
    };
    device->ops->gemm(device, &gemm);
}

static void run_gate(const struct model *model, const struct layer_weights *layer, int32_t n_rows)
{
    struct gate_params gate = {
        .out = input_of(&layer->o, model->buffers.attended),
        .in = model->buffers.ungated,
        .gates = model->buffers.qkv,
        .weight = layer->output_norm,
        .n_rows = n_rows,
        .width = layer->o.w.k,
        .eps = model->config.norm_eps,
    };
    gate.gates.data = (uint16_t *)gate.gates.data + layer->gate_column;
    model->device->ops->gate(model->device, &gate);
}

static void run_attention(const struct model *model, const struct batch *batch, int32_t index,
                          int32_t *chosen)
{
    struct device *device = model->device;
    const struct layer_weights *layer = &model->weights.layers[index];
    const struct pass_buffers *buffers = &model->buffers;

    struct norm_params norm = add_and_norm(model, layer->attention_norm, batch->n_rows);
    norm.out.type = layer->qkv.in_type;
    if (index == 0)
        norm.delta.data = NULL;
    device->ops->norm(device, &norm);
    project(device, batch, &layer->qkv, GEMM_PLAIN, buffers->normed, buffers->qkv);

    const struct attention_pass pass = {
        .out = layer->gates_output ? buffers->ungated : input_of(&layer->o, buffers->attended),
        .qkv = buffers->qkv,
        .k_column = layer->k_column,
        .v_column = layer->v_column,
        .gate_column = layer->gate_column,
        .batch = *batch,
        .chosen = chosen,
        .limits = batch_limits(&model->limits),
        .workspace = buffers->workspace,
    };
    backend_of(&model->attention[index])->run(device, &model->attention[index], &pass);
    if (layer->gates_output)
        run_gate(model, layer, batch->n_rows);
    project(device, batch, &layer->o, GEMM_PLAIN, buffers->attended, buffers->delta);
}

static void run_mlp(const struct model *model, const struct batch *batch, int32_t index)
{
    struct device *device = model->device;
    const struct layer_weights *layer = &model->weights.layers[index];
    const struct pass_buffers *buffers = &model->buffers;

    struct norm_params norm = add_and_norm(model, layer->mlp_norm, batch->n_rows);
    norm.out.type = layer->gate_up.in_type;
    device->ops->norm(device, &norm);
    project(device, batch, &layer->gate_up, GEMM_SWIGLU, buffers->normed,
            input_of(&layer->down, buffers->gated));
    project(device, batch, &layer->down, GEMM_PLAIN, buffers->gated, buffers->delta);
}

/* Keeps the lists of the layer that has just run, and returns where those of the next go. */
static int32_t *keep_chosen(const struct model *model, const struct batch *batch,
                            const struct watched_rows *watched, int32_t *kept)
{
    size_t n_heads = model->config.attention.n_kv_heads, n_chosen = model->config.info.selection.n_chosen;
    if (batch->kind == ROWS_DECODE)
        return kept + n_heads * batch->n_rows * n_chosen;
    for (size_t head = 0; watched && head < n_heads; head++)
        for (int32_t i = 0; i < watched->n_rows; i++, kept += n_chosen)
            model->device->ops->copy(model->device, kept,
                                     model->buffers.chosen +
                                         (head * batch->n_rows + watched->rows[i]) * n_chosen,
                                     n_chosen * sizeof(int32_t));
    return kept;
}

void model_forward(struct model *model, const struct batch *batch, const int32_t *tokens,
                   const int32_t *last_tokens, const struct watched_rows *watched)
{
    const struct model_limits *limits = &model->limits;
    assert(model->memory && batch->max_len <= limits->max_len);
    assert(batch->n_rows <=
           (batch->kind == ROWS_DECODE ? limits->max_decode_rows : limits->max_prefill_rows));
    assert(!watched || watched->n_rows <= limits->max_decode_rows);
    if (model->config.is_bdh) {
        bdh_forward(model, batch, tokens, last_tokens);
        return;
    }

    const struct embed_params embed = {
        .residual = model->buffers.residual,
        .table = model->weights.embedding,
        .tokens = tokens,
        .last_tokens = last_tokens,
        .n_rows = batch->n_rows,
        .scale = model->config.embed_scale,
    };
    model->device->ops->embed(model->device, &embed);
    int32_t *kept = model->buffers.kept_chosen;
    for (int32_t i = 0; i < model->config.n_layers; i++) {
        run_attention(model, batch, i, batch->kind == ROWS_DECODE ? kept : model->buffers.chosen);
        if (!model->config.hybrid.is_linear[i])
            kept = keep_chosen(model, batch, watched, kept);
        run_mlp(model, batch, i);
    }
}

/* The last MLP's output is still in `delta`. A norm that gathers rows adds it without storing the sum, which
 * is why this can be called again. */
struct activations model_logits(struct model *model, enum row_kind kind, const int32_t *rows, int32_t n_rows)
{
    struct device *device = model->device;
    assert(model->memory && rows && n_rows <= model->limits.max_logit_rows);
    if (model->config.is_bdh)
        return bdh_logits(model, rows, n_rows);

    struct norm_params norm = add_and_norm(model, model->weights.final_norm, n_rows);
    norm.rows = rows;
    norm.out_scale = model->config.logit_scale;
    device->ops->norm(device, &norm);

    const struct gemm_params head = {
        .out = model->buffers.logits,
        .in = norm.out,
        .w = model->weights.head,
        .n_rows = n_rows,
        .kind = kind,
        .epilogue = GEMM_PLAIN,
    };
    device->ops->gemm(device, &head);
    return head.out;
}
