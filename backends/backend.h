/* backend: one kind of attention, written once against the device's operations.
 *
 * A backend takes a layer from its projected q, k and v to the input of its output projection, so it owns
 * RoPE and the cache. It states what memory it needs, and the model provides it. */
#pragma once
#include "kernels/device.h"

enum backend_id {
    BACKEND_DENSE,
    BACKEND_INFLLM_V2,
    BACKEND_NSA,
    BACKEND_LINEAR,
    BACKEND_BDH,
    BACKEND_BDH_NORMALISED,
    N_BACKENDS
};

/* A layer's attention as the config and the flags describe it. */
struct attention_config {
    enum backend_id backend;
    int32_t n_heads, n_kv_heads, head_dim;
    float linear_scale; /* Of a linear layer's output. */
    int32_t value_dim;  /* This and the next: BDH only, whose head_dim counts latents. */
    enum latent_rotation rotation;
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
    const float *inv_freq; /* For BDH, the frequencies of struct latents. */
    float rope_scale;
    struct nsa_weights compression; /* Only where NSA learns it. */
    const float *slopes;            /* See struct linear_attention_params. */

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
    /* BDH only: [n_rows][value_dim]. Its out and qkv are fp32 of any stride, and qkv holds latents. */
    float *values;
    struct batch batch;
    int32_t *chosen; /* Out, only where blocks are selected: see struct top_blocks_params. */
    struct batch_limits limits;
    void *workspace; /* workspace_bytes() at those limits. It keeps nothing, so all layers share it. */
};

struct backend {
    const char *name;

    /* Each is NULL where the backend needs none. State is per sequence, and position 0 resets it. */
    size_t (*page_size_bytes)(const struct attention_config *config);
    size_t (*state_size_bytes)(const struct attention_config *config);
    size_t (*workspace_bytes)(const struct device *device, const struct attention_config *config,
                              const struct batch_limits *limits);

    /* Appends the batch to the layer's cache and attends. It only queues operations. */
    void (*run)(struct device *device, const struct attention_layer *layer,
                const struct attention_pass *pass);
};

extern const struct backend *const backends[N_BACKENDS];
