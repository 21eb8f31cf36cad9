/* backend: one kind of attention, written once against the device's operations.
 *
 * A backend takes a layer from its projected q, k and v to the input of its output projection, so it owns
 * RoPE and the cache. It states what memory it needs, and the model provides it. */
#pragma once
#include "kernels/device.h"

enum backend_id { BACKEND_DENSE, BACKEND_INFLLM_V2, BACKEND_NSA, N_BACKENDS };

/* A layer's attention as the config and the flags describe it. */
struct attention_config {
    enum backend_id backend;
    int32_t n_heads, n_kv_heads, head_dim;
    struct sparsity sparsity; /* This and the rest: only where blocks are selected. */
    enum sparse_order order;
    bool select_before_rope;
    struct nsa_shape nsa;
};

/* Pointers are device memory. See struct prepare_params for the norms and RoPE. */
struct attention_layer {
    struct attention_config config;
    const float *q_norm, *k_norm;
    float norm_eps;
    const float *inv_freq;
    float rope_scale;
    struct nsa_weights compression; /* Only where NSA learns it. */

    int32_t n_pages;
    void *pages; /* n_pages * page_size_bytes(), in the backend's own order. */
    void *state; /* state_size_bytes() for each slot. */
};

/* What every batch stays within. */
struct batch_limits {
    int32_t max_prefill_rows, max_decode_rows, max_len;
};

struct attention_pass {
    struct activations out; /* bf16 or FP8, n_heads * head_dim wide. */
    struct activations qkv; /* bf16. Queries start at column 0. */
    int32_t k_column, v_column;
    int32_t gate_column; /* Only where the backend has gates. */
    struct batch batch;
    struct batch_limits limits;
    void *workspace; /* workspace_bytes() at those limits. It keeps nothing, so all layers share it. */
};

struct backend {
    const char *name;
    size_t (*page_size_bytes)(const struct attention_config *config);
    size_t (*state_size_bytes)(const struct attention_config *config); /* Per sequence. NULL for none. */
    size_t (*workspace_bytes)(const struct device *device, const struct attention_config *config,
                              const struct batch_limits *limits);

    /* Appends the batch to the layer's cache and attends. It only queues operations. */
    void (*run)(struct device *device, const struct attention_layer *layer,
                const struct attention_pass *pass);
};

extern const struct backend *const backends[N_BACKENDS];
