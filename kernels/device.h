/* device: memory, one in-order stream, and the operations that run on it.
 *
 * One thread at a time may use a device. Work is queued, and may run before the call returns (CPU) or
 * later (CUDA). Queueing never allocates, waits or reports: a failure sticks to the device, and the next
 * event_wait() or synchronize() returns it. */
#pragma once
#include "base/error.h"
#include "kernels/bdh_ops.h"
#include "kernels/linear_ops.h"
#include "kernels/nsa.h"
#include "kernels/ops.h"

#ifdef __cplusplus
extern "C" {
#endif

struct device;
struct device_event;
struct device_graph;

struct device_ops {
    void (*close)(struct device *device);

    /* Memory is 256-byte aligned and starts undefined. NULL when there is not enough; frees accept NULL. */
    void *(*alloc)(struct device *device, size_t size_bytes);
    void (*free)(struct device *device, void *memory);
    void *(*alloc_host)(struct device *device, size_t size_bytes); /* Pinned, for copies that overlap. */
    void (*free_host)(struct device *device, void *memory);
    void (*memory_info)(struct device *device, size_t *free_bytes, size_t *total_bytes);

    /* Queued like operations: the host side must stay as it is until they have run. */
    void (*upload)(struct device *device, void *dst, const void *host_src, size_t size_bytes);
    void (*download)(struct device *device, void *host_dst, const void *src, size_t size_bytes);
    void (*zero)(struct device *device, void *dst, size_t size_bytes);
    void (*copy)(struct device *device, void *dst, const void *src, size_t size_bytes);

    int (*synchronize)(struct device *device, struct error *err);
    struct device_event *(*event_new)(struct device *device); /* NULL when out of memory. */
    void (*event_free)(struct device *device, struct device_event *event);
    void (*event_record)(struct device *device, struct device_event *event);
    int (*event_wait)(struct device *device, struct device_event *event, struct error *err);

    /* Optional, all four or none. Operations between begin and end are recorded instead of run. */
    void (*graph_begin)(struct device *device);
    int (*graph_end)(struct device *device, struct device_graph **out, struct error *err);
    void (*graph_launch)(struct device *device, struct device_graph *graph);
    void (*graph_free)(struct device *device, struct device_graph *graph);

    /* A workspace needs no initial contents and keeps nothing, so operations may share one. */
    size_t (*score_blocks_workspace_bytes)(const struct attention_limits *limits);
    size_t (*attend_workspace_bytes)(const struct attention_limits *limits);

    /* See ops.h. Each needs at least one row. Weights may be read ahead of their turn in the queue, so
     * synchronize() between pack() and their first use. */
    void (*pack)(struct device *device, const struct pack_params *params);
    void (*fill_random)(struct device *device, const struct fill_random_params *params);
    void (*embed)(struct device *device, const struct embed_params *params);
    void (*norm)(struct device *device, const struct norm_params *params);
    void (*quantize)(struct device *device, const struct quantize_params *params);
    void (*gemm)(struct device *device, const struct gemm_params *params);
    void (*prepare)(struct device *device, const struct prepare_params *params);
    void (*score_blocks)(struct device *device, const struct score_blocks_params *params);
    void (*top_blocks)(struct device *device, const struct top_blocks_params *params);
    void (*max_pooling_1d_varlen)(struct device *device, const struct max_pooling_params *params);
    void (*attend)(struct device *device, const struct attend_params *params);
    void (*sample)(struct device *device, const struct sample_params *params);

    /* See nsa.h. */
    size_t (*nsa_workspace_bytes)(const struct attention_limits *limits, const struct nsa_shape *shape);
    void (*nsa_compress)(struct device *device, const struct nsa_compress_params *params);
    void (*nsa_attend)(struct device *device, const struct nsa_attend_params *params);

    /* See linear_ops.h and bdh_ops.h. */
    size_t (*linear_attention_workspace_bytes)(const struct linear_form *form, int32_t max_rows);
    void (*linear_attention)(struct device *device, const struct linear_attention_params *params);
    void (*full_softmax)(struct device *device, const struct full_softmax_params *params);
    void (*rotate_heads)(struct device *device, const struct rotate_heads_params *params);
    void (*gate)(struct device *device, const struct gate_params *params);
    void (*lowrank)(struct device *device, const struct lowrank_params *params);
    void (*relu_lowrank)(struct device *device, const struct lowrank_params *params);
    void (*layer_norm)(struct device *device, const struct layer_norm_params *params);
    void (*rotate_latents)(struct device *device, const struct rotate_latents_params *params);
    void (*fused_state_aligned)(struct device *device, const struct state_aligned_params *params);
};

enum device_kind { DEVICE_CPU, DEVICE_CUDA };

/* The head of each device's own state. */
struct device {
    const struct device_ops *ops;
    enum device_kind kind;
    char name[96];         /* For the log: "NVIDIA H200". */
    unsigned weight_types; /* Bit 1 << dtype for each type of weights that it multiplies. */
    bool widens_fp8;       /* It can multiply FP8 weights by bf16 activations. */
};

/* On failure the message says in one line why the device cannot be used. */
int cpu_device_open(struct device **out, struct error *err);
int cuda_device_open(struct device **out, int index, struct error *err);

/* A CUDA device's cudaStream_t, on which a benchmark records its own events. */
void *cuda_device_stream(struct device *device);

#ifdef __cplusplus
}
#endif
