/* The inside of a model, which model.c loads and forward.c runs. */
#pragma once
#include "server/model/weights.h"

/* What a pass writes. Any that can feed a GEMM has room for both bf16 and FP8. */
struct pass_buffers {
    float *residual;
    struct activations normed, qkv, attended, gated;
    struct activations ungated; /* Attention's output, in a layer that gates it. */
    struct activations delta;   /* A sublayer's output, which the next norm adds to the residual. */
    struct activations logits;
    struct bdh_buffers bdh; /* In place of all but the residual and the logits. */
    int32_t *chosen;        /* Of one layer of a prefill pass. */
    int32_t *kept_chosen;   /* See model_chosen(). */
    void *workspace;
};

struct model {
    struct device *device;
    struct model_config config;
    struct model_weights weights;
    struct attention_layer *attention; /* [n_layers] */

    /* From model_reserve(). */
    void *memory; /* One allocation holds the buffers and the pages. */
    struct model_limits limits;
    struct pass_buffers buffers;
};

static inline struct batch_limits batch_limits(const struct model_limits *limits)
{
    return (struct batch_limits){limits->max_prefill_rows, limits->max_decode_rows, limits->max_len};
}
