/* What the backends that keep keys and values in pages have in common. */
#pragma once
#include "backends/backend.h"

static inline size_t paged_max_rows(const struct batch_limits *limits)
{
    return (size_t)MAX(limits->max_prefill_rows, limits->max_decode_rows);
}

/* Of the queries that prepare() writes. */
static inline size_t paged_q_size_bytes(const struct attention_config *config,
                                        const struct batch_limits *limits)
{
    return paged_max_rows(limits) * config->n_heads * config->head_dim * sizeof(uint16_t);
}

/* The limits of dense attention. */
static inline struct attention_limits paged_limits(const struct attention_config *config,
                                                   const struct batch_limits *limits)
{
    return (struct attention_limits){
        .max_prefill_rows = limits->max_prefill_rows,
        .max_decode_rows = limits->max_decode_rows,
        .max_len = limits->max_len,
        .n_heads = config->n_heads,
        .n_kv_heads = config->n_kv_heads,
        .head_dim = config->head_dim,
    };
}

/* Writes q and the cache, with the layer's norms and RoPE. */
static inline struct prepare_params paged_prepare(const struct attention_layer *layer,
                                                  const struct attention_pass *pass, struct kv_cache cache,
                                                  void *q)
{
    return (struct prepare_params){
        .q = q,
        .cache = cache,
        .batch = pass->batch,
        .qkv = pass->qkv,
        .k_column = pass->k_column,
        .v_column = pass->v_column,
        .n_heads = layer->config.n_heads,
        .q_norm = layer->q_norm,
        .k_norm = layer->k_norm,
        .norm_eps = layer->norm_eps,
        .inv_freq = layer->inv_freq,
        .rope_scale = layer->rope_scale,
    };
}

/* Dense attention over what that wrote. */
static inline struct attend_params paged_attend(const struct prepare_params *prepared, struct activations out,
                                                void *workspace)
{
    return (struct attend_params){
        .out = out,
        .q = prepared->q,
        .cache = prepared->cache,
        .batch = prepared->batch,
        .n_heads = prepared->n_heads,
        .workspace = workspace,
    };
}
