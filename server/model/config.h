/* config: what config.json, generation_config.json and the flags together say about a model.
 * Whatever the forward pass would get wrong is refused here, by name. */
#pragma once
#include "backends/backend.h"
#include "server/model/model.h"
#include "server/model/rope.h"

/* What the tensors are called. All but the first have Native Sparse Attention. */
enum checkpoint_format { FORMAT_LLAMA, FORMAT_NSA_MODULE, FORMAT_LLAMA_NSA, FORMAT_FLA, N_FORMATS };

struct model_config {
    const char *family; /* "Llama" */
    enum checkpoint_format format;
    int32_t n_layers, hidden_size, intermediate_size;
    struct attention_config attention;
    struct rope rope;
    float norm_eps;
    float embed_scale, residual_scale, logit_scale; /* MiniCPM's muP; 1 elsewhere. */
    bool qkv_bias, o_bias, qk_norm, tied_head;
    bool fp8_checkpoint;
    struct model_info info; /* All but the description. */
};

int model_config_read(struct model_config *out, const char *folder, const struct model_options *options,
                      struct error *err);
