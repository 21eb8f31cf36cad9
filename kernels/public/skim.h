/* libskim: skimd's kernels for other programs, on an NVIDIA Hopper GPU or on the CPU.
 * Build with `pkg-config --cflags --libs libskim`. The manual is libskim.md.
 *
 * Errors    A function that returns int gives 0 or a negated errno code, and skim_error() then says why.
 * Structs   Each begins with its size: set size_bytes to sizeof, and leave what you do not set zero. Later
 *           versions only add fields at the end, whose zero means what was done before.
 * Memory    Pointers are the device's memory unless they are said to be on the host, and point to dense row-major
 *           arrays that start at a multiple of 16 bytes. Memory from elsewhere, such as a tensor's, will do.
 * Order     Operations are queued and run in order. Their memory must stay valid until they have run, but their
 *           structs need not. A failure of the device sticks, and skim_synchronize() reports it.
 * Threads   One thread at a time may use a device and the things made on it, which must be freed before it is
 *           closed. Functions that free or close accept NULL. */
#ifndef SKIM_H
#define SKIM_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Of the library that is running, such as "0.2.0". */
const char *skim_version(void);

/* Why this thread's last failed call failed. The text holds until its next one. */
const char *skim_error(void);

enum skim_type { SKIM_BF16 = 1, SKIM_F16 = 2, SKIM_F32 = 3, SKIM_FP8_E4M3 = 4 };

/* Devices */

struct skim_device;

/* `name` is "cpu", "cuda" or "cuda:N". A process may use only one GPU, but may open it many times. */
int skim_device_open(struct skim_device **out, const char *name);
void skim_device_close(struct skim_device *device);

/* The cudaStream_t on which a GPU's operations are queued; NULL for the CPU. */
void *skim_device_stream(struct skim_device *device);

int skim_alloc(void **out, struct skim_device *device, size_t size_bytes);
void skim_free(struct skim_device *device, void *memory);

/* These three return once everything that was queued has run. */
int skim_upload(struct skim_device *device, void *dst, const void *host_src, size_t size_bytes);
int skim_download(struct skim_device *device, void *host_dst, const void *src, size_t size_bytes);
int skim_synchronize(struct skim_device *device);

/* FP8 GEMM
 *
 * out[m][n] = in[m][k] * weights[n][k]^T, with a scale for each 1 x 128 group of `in` and each 128 x 128 block of
 * the weights. A value is its FP8 number times its scale. n and k are multiples of 128, and all three are at most
 * 2^20. The scales of `in` are [k / 128][m rounded up to a multiple of 128]. */

struct skim_weights;

struct skim_weights_params {
    size_t size_bytes;
    const void *data;    /* [n][k] */
    const float *scales; /* For FP8, [n / 128][k / 128]. NULL for the other types, which get quantised. */
    int64_t n, k;
    int64_t type; /* Any enum skim_type. */
};

/* Copies the matrix into the device's own layout, and waits for that. */
int skim_weights_new(struct skim_weights **out, struct skim_device *device,
                     const struct skim_weights_params *params);
void skim_weights_free(struct skim_weights *weights);

struct skim_quantize_params {
    size_t size_bytes;
    void *out; /* FP8 [m][k] */
    float *out_scales;
    const void *in; /* bf16 [m][k] */
    int64_t m, k;
};

int skim_quantize_fp8(struct skim_device *device, const struct skim_quantize_params *params);

/* With either, a row's result is the same bits whatever other rows there are. */
enum skim_gemm_schedule {
    SKIM_GEMM_DATA_PARALLEL = 0, /* For many rows. */
    SKIM_GEMM_SPLIT_K = 1,       /* For a few. */
};

struct skim_gemm_params {
    size_t size_bytes;
    void *out;
    const void *in; /* FP8 */
    const float *in_scales;
    const struct skim_weights *weights;
    int64_t m;
    int64_t out_type; /* SKIM_BF16, SKIM_F16 or SKIM_F32. */
    int64_t schedule; /* enum skim_gemm_schedule */
};

int skim_gemm_fp8(struct skim_device *device, const struct skim_gemm_params *params);

/* InfLLM-v2's pooling of window scores to blocks
 *
 * With r = block_size / kernel_stride, w the sequence's windows (at most max_k) and c the query's block, out[b] is
 *   +inf                                      if b < init_blocks or c - local_blocks <= b <= c, and otherwise
 *   the largest of score[r b - 1 .. r b + r)  within [0, w), or -inf if there is none. */

struct skim_max_pooling_params {
    size_t size_bytes;
    void *out;                   /* [n_heads][total_q][out_len] */
    const void *score;           /* [n_heads][total_q][max_k] */
    const int32_t *cu_seqlens_q; /* [n_seqs + 1], from 0 to total_q. These three need no special alignment. */
    const int32_t *cu_seqlens_k; /* [n_seqs + 1], in windows. */
    const int32_t *cache_lens;   /* [n_seqs]: the tokens before each sequence's first query. */
    int64_t type;                /* SKIM_BF16 or SKIM_F16. */
    int64_t n_seqs, n_heads, total_q, max_k, out_len;
    int64_t local_blocks, init_blocks, block_size, kernel_stride;
};

int skim_max_pooling_1d_varlen(struct skim_device *device, const struct skim_max_pooling_params *params);

/* Native Sparse Attention: a whole layer for training, projections included
 *
 * A plan serves one packed batch of sequences. It holds no parameters and nothing of a pass, so layers may share it.
 * The same inputs give the same bits. */

struct skim_nsa;

struct skim_nsa_config {
    size_t size_bytes;
    const int32_t *cu_seqlens; /* On the host: [n_seqs + 1], rising strictly from 0 to n_tokens. */
    const float *inv_freq;     /* On the host: RoPE's [head_dim / 2] frequencies. */
    int64_t n_seqs;
    int64_t type; /* SKIM_BF16 or SKIM_F16: of x, y, the parameters and all their gradients. */
    int64_t hidden_size, n_heads, n_kv_heads, head_dim;
    int64_t window_tokens, window_stride; /* Of compression. */
    int64_t block_tokens, topk;           /* Of selection. topk counts ... */
    int64_t init_blocks, local_blocks;    /* ... these, which are always selected. */
    int64_t sliding_keys;                 /* The query's own among them. */
    int64_t mean_pooling;                 /* 1: a window is its mean, and its stride equals its tokens. */
    int64_t gate_per_head;                /* 1: each head has three gates. 0: the heads share three. */
};

/* The parameters, or their gradients. Mean pooling does not use the last three. */
struct skim_nsa_parameters {
    size_t size_bytes;
    void *proj_q;                        /* [n_heads * head_dim][hidden_size] */
    void *proj_k, *proj_v;               /* [n_kv_heads * head_dim][hidden_size] */
    void *proj_o;                        /* [hidden_size][n_heads * head_dim] */
    void *gate;                          /* [3, or 3 * n_heads][hidden_size] */
    void *compress_key, *compress_value; /* [n_kv_heads][window_tokens * head_dim][head_dim] */
    void *intra_block_pe;                /* [n_kv_heads][window_tokens][head_dim] */
};

struct skim_nsa_pass {
    size_t size_bytes;
    const struct skim_nsa_parameters *parameters; /* On the host. */
    const void *x;                                /* [n_tokens][hidden_size] */
    void *saved;     /* The forward pass writes it, and the backward pass reads it. */
    void *workspace; /* It keeps nothing. */
};

/* Both wait for the device. */
int skim_nsa_new(struct skim_nsa **out, struct skim_device *device, const struct skim_nsa_config *config);
void skim_nsa_free(struct skim_nsa *nsa);

size_t skim_nsa_saved_bytes(const struct skim_nsa *nsa);
size_t skim_nsa_forward_workspace_bytes(const struct skim_nsa *nsa);
size_t skim_nsa_backward_workspace_bytes(const struct skim_nsa *nsa);

/* y, d_y and d_x are shaped as x. The gradients are overwritten, and none passes through the choice of blocks. */
int skim_nsa_forward(const struct skim_nsa *nsa, const struct skim_nsa_pass *pass, void *y);
int skim_nsa_backward(const struct skim_nsa *nsa, const struct skim_nsa_pass *pass, const void *d_y,
                      void *d_x, const struct skim_nsa_parameters *gradients);

#ifdef __cplusplus
}
#endif

#endif
