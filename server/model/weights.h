/* weights: which tensors a model has, the type that each takes on the device, and where it lies there.
 * Projections that share an input are fused, so a layer is four matrices. */
#pragma once
#include "server/model/config.h"

struct linear {
    struct weights w;
    const float *bias;  /* Or NULL. */
    enum dtype in_type; /* Of the activations that it multiplies: bf16 or FP8. */
};

struct layer_weights {
    const float *attention_norm, *mlp_norm;
    const float *q_norm, *k_norm; /* Or NULL. */
    struct linear qkv;            /* Each part starts on a block row, so that it keeps its own scales. */
    int32_t k_column, v_column;   /* In its output. */
    int32_t gate_column;          /* Of a fourth part, if any: NSA's gates, or those of the next flag. */
    bool gates_output;            /* The attention's output is multiplied by that part's sigmoid. */
    const float *output_norm;     /* Before that gate, or NULL. */
    struct linear o;
    struct linear gate_up, down; /* For GEMM_SWIGLU, and of one in_type. */
    struct nsa_weights compression;
    bool gate_per_head; /* Of NSA, as the gate's shape says. */
};

struct model_weights {
    void *memory; /* One allocation on the device holds everything. */
    struct weights embedding, head;
    const float *final_norm, *inv_freq;
    struct layer_weights *layers;
    const float *slopes;    /* Of linear attention's decay, or NULL. */
    struct bdh_weights bdh; /* In place of the tables, the norm and the layers. */
    int64_t n_parameters;
};

/* Returns with the device idle. On failure there is nothing to free. */
int model_weights_load(struct model_weights *out, const char *folder, const struct model_config *config,
                       enum quantization quantization, struct device *device, struct error *err);

void model_weights_free(struct model_weights *weights, struct device *device);
