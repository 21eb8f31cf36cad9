#include "backends/embedding.h"

#include <math.h>

struct embedding {
    struct sublayer sublayer;
    struct embedding_config config;
    struct projection table, head_table;
    bool has_one_table;
    const char *stored_head; /* The module that the head's rows come from. */
};

struct head {
    struct sublayer sublayer;
    const struct embedding *embedding;
};

static int supports(const struct sublayer *sublayer, const struct device *device, struct error *err)
{
    const struct embedding_config *config = &((const struct embedding *)sublayer)->config;
    const struct core_shape shape = {.hidden_size = config->hidden_size, .vocab_size = config->vocab_size};
    return ASK_DEVICE(device, core, &shape, err);
}

static bool is_stored(const struct weight_plan *plan, const char *module)
{
    return module && plan_find(plan, tensor_name(module, "weight").text) > 0;
}

static void plan_table(struct weight_plan *plan, struct projection *out,
                       const struct embedding_config *config, const char *module, int32_t n_rows,
                       float deviation, enum precision precision)
{
    plan_matrix(plan, out, config->hidden_size, precision);
    plan_rows(plan, (struct stored_rows){module, n_rows, .deviation = deviation});
}

/* Random tables undo the model's scalings, so that the residual and the logits are near 1. */
static void plan_weights(struct sublayer *sublayer, struct weight_plan *plan)
{
    struct embedding *embedding = (struct embedding *)sublayer;
    const struct embedding_config *config = &embedding->config;
    const float head_deviation = 1 / (sqrtf(config->hidden_size) * config->logit_scale);
    const bool has_head = is_stored(plan, config->head_module);
    const bool has_table = is_stored(plan, config->module);
    const int32_t n_tokens = config->vocab_size, n_logits = config->n_logits ? config->n_logits : n_tokens;
    embedding->has_one_table = config->tied && !config->lender && !(has_head && has_table);
    embedding->stored_head = embedding->has_one_table && !has_head ? config->module : config->head_module;
    if (embedding->has_one_table) {
        plan_table(plan, &embedding->table, config, embedding->stored_head, n_tokens, head_deviation,
                   PRECISION_WIDE);
        return;
    }
    if (!config->lender || has_table)
        plan_table(plan, &embedding->table, config, config->module, n_tokens, 1 / config->scale,
                   PRECISION_WIDE);
    if (!config->lender || has_head || config->has_own_head || n_logits != n_tokens)
        plan_table(plan, &embedding->head_table, config, config->head_module, n_logits, head_deviation,
                   config->lender ? PRECISION_BY_FLAG : PRECISION_WIDE_OR_4BIT);
}

/* The embedding that has this one of the tables. */
static const struct embedding *owner_of(const struct embedding *embedding, const struct projection *table)
{
    return embedding->config.lender && table->w.n == 0 ? (const struct embedding *)embedding->config.lender
                                                       : embedding;
}

static void embed(const struct sublayer *sublayer, const struct pass *pass)
{
    const struct embedding *own = (const struct embedding *)sublayer, *embedding = owner_of(own, &own->table);
    const struct embed_params params = {
        .residual = pass->input.residual,
        .table = embedding->table.w,
        .tokens = pass->tokens,
        .n_rows = pass->batch.n_rows,
        .scale = embedding->config.scale,
        .norm_eps = embedding->config.norm_eps,
    };
    pass->device->core->embed(pass->device, &params);
}

static void predict(const struct sublayer *sublayer, const struct pass *pass)
{
    const struct embedding *own = ((const struct head *)sublayer)->embedding;
    const struct embedding *embedding = owner_of(own, &own->head_table);
    const struct embedding_config *config = &embedding->config;
    struct device *device = pass->device;

    const struct projection *table = embedding->has_one_table ? &embedding->table : &embedding->head_table;
    struct pass scaled = *pass;
    scaled.input.out_scale = config->logit_scale;
    project(pass, table, GEMM_PLAIN, normalise_for(&scaled, table), pass->out);
    if (config->logit_cap > 0) {
        const struct soft_cap_params cap = {
            .logits = pass->out,
            .n_rows = pass->batch.n_rows,
            .width = config->vocab_size,
            .cap = config->logit_cap,
        };
        device->core->soft_cap(device, &cap);
    }
}

static const struct backend embedding_backend = {"embedding", supports, plan_weights, NULL, embed};
static const struct backend head_backend = {"head", .run = predict};

struct sublayer *embedding_new(const struct embedding_config *config)
{
    const struct embedding embedding = {.sublayer.backend = &embedding_backend, .config = *config};
    return sublayer_copy(&embedding, sizeof embedding);
}

void embedding_borrow(struct sublayer *embedding, const struct sublayer *lender)
{
    struct embedding_config *config = &((struct embedding *)embedding)->config;
    config->module = config->head_module = NULL;
    config->lender = lender;
}

void embedding_copy_head(struct sublayer *embedding)
{
    struct embedding_config *config = &((struct embedding *)embedding)->config;
    const struct embedding *lender = (const struct embedding *)config->lender;
    config->has_own_head = !is_4bit(lender->head_table.w.format);
    config->head_module = config->has_own_head ? lender->stored_head : NULL;
}

struct sublayer *head_new(const struct sublayer *embedding)
{
    const struct head head = {{.backend = &head_backend}, (const struct embedding *)embedding};
    return sublayer_copy(&head, sizeof head);
}
