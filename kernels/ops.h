/* The operations' parameters. Each is a whole stage of a forward pass, so that a device is free to fuse.
 * Pointers are device memory, 16-byte aligned unless they point to integers. Arithmetic is fp32 or better.
 * Parameters that break a rule stated here are the caller's bug, and assert. */
#pragma once
#include "kernels/tensors.h"

/* Loading */

/* Converts n_rows rows of a row-major matrix and stores them, with their padding, in dst.
 * Where dst has row_scales, it gets the source's or ones.
 * FP8 to FP8 keeps the bytes and scales; anything else to FP8 quantises each block as activations are. */
struct pack_params {
    struct weights dst;
    int32_t dst_block;           /* Source rows [128 i, 128 i + 128) become the block row ... */
    int32_t dst_block_stride;    /* ... dst_block + i * dst_block_stride. */
    const void *src;             /* [n_rows][dst.k] */
    const float *src_scales;     /* FP8 only: [ceil(n_rows / 128)][ceil(k / 128)], or NULL for ones. */
    const float *src_row_scales; /* FP8 only: [n_rows], or NULL for ones. An FP8 dst needs row_scales then. */
    enum dtype src_type;
    int32_t n_rows;
};

/* dst[i] is a bf16 draw, about normal with mean 0, that depends on the seed and i alone. */
struct fill_random_params {
    void *dst;
    int64_t n_values;
    uint64_t seed;
    float deviation;
};

/* The layers */

/* residual[i] = scale * table[token i] */
struct embed_params {
    float *residual;            /* [n_rows][table.k] */
    struct weights table;       /* Not FP8. */
    const int32_t *tokens;      /* [n_rows]: an id, or -1 - slot for last_tokens[slot]. */
    const int32_t *last_tokens; /* As sample() left them. */
    int32_t n_rows;
    float scale;
};

/* x = residual + delta_scale * delta;  residual = x;  out = out_scale * weight * x / sqrt(mean(x^2) + eps) */
struct norm_params {
    struct activations out;   /* bf16 or FP8. */
    float *residual;          /* [..][width] */
    struct activations delta; /* bf16; data is NULL for none. */
    const float *weight;      /* [width] */
    const int32_t *rows;      /* Optional: out row i comes from row rows[i] of both inputs, which stay. */
    int32_t n_rows;
    int32_t width; /* A multiple of 8, at most MAX_NORM_WIDTH. */
    float delta_scale, out_scale, eps;
};

enum { MAX_NORM_WIDTH = 16384 };

struct quantize_params {
    struct activations out; /* FP8. */
    struct activations in;  /* bf16. */
    int32_t n_rows, width;
};

enum gemm_epilogue {
    GEMM_PLAIN,  /* out = y, w.n wide, in bf16, fp16 or fp32. */
    GEMM_SWIGLU, /* w is pairs of block rows, gate and up. out = silu(gate) * up, w.n / 2 wide, in in.type. */
};

/* y = in * w^T + bias: split-K for decode rows, data-parallel for prefill rows.
 * It may overwrite out's columns up to the next multiple of 128, and no row past n_rows. */
struct gemm_params {
    struct activations out;
    struct activations in; /* bf16, or FP8 if w is. FP8 weights need FP8 here unless the device widens_fp8. */
    struct weights w;
    const float *bias; /* Optional, GEMM_PLAIN only: [round_up(w.n, 128)]. */
    int32_t n_rows;
    enum row_kind kind;
    enum gemm_epilogue epilogue;
};

/* Attention */

/* Normalises q and k per head, rotates them, and appends k and v to the cache with the windows they complete.
 * A window is the mean of the stored keys, summed in fp32 in token order and rounded once. */
struct prepare_params {
    void *q; /* Out: bf16 [n_rows][n_heads][head_dim]. */
    struct kv_cache cache;
    struct batch batch;
    struct activations qkv;     /* bf16. Queries start at column 0. */
    int32_t k_column, v_column; /* Multiples of 64. */
    int32_t n_heads;
    const float *q_norm, *k_norm; /* [head_dim] RMS weights, or both NULL. */
    float norm_eps;
    const float *inv_freq; /* [head_dim / 2], or NULL for no RoPE. The angle is the fp32 product with ... */
    float rope_scale;      /* ... the position; elements i and i + head_dim / 2 turn by it, times this. */
};

/* InfLLM-v2's scores, summed over the group, rounded to bf16 and max-pooled to blocks.
 * Writes the candidates of sparse rows; the rest of `scores` is left undefined. */
struct score_blocks_params {
    void *scores;         /* Out: bf16 [n_kv_heads][n_rows][score_stride], never negative or NaN. */
    int32_t score_stride; /* A multiple of 64, at least ceil(batch.max_len / 64). */
    const void *q;
    struct kv_cache cache;
    struct batch batch;
    struct sparsity sparsity;
    int32_t n_heads;
    void *workspace; /* score_blocks_workspace_bytes() */
};

/* Each sparse row's best candidates, in ascending order. The lower block wins a tie. */
struct top_blocks_params {
    int32_t *chosen; /* Out: [n_kv_heads][n_rows][n_chosen]; undefined for dense rows. */
    const void *scores;
    int32_t score_stride;
    struct batch batch;
    struct sparsity sparsity;
    int32_t n_kv_heads;
};

/* InfLLM-v2's pooling as an operation of its own. With r = block_size / kernel_stride, n the sequence's
 * windows (at most max_k) and qb the query's block, out[b] is
 *   +inf                                       if b < init_blocks or qb - local_blocks <= b <= qb,
 *   the largest of score[r b - 1 .. r b + r)   within [0, n), or -inf if that is empty. */
struct max_pooling_params {
    void *out;                                               /* [n_kv_heads][total_q][out_len] */
    const void *score;                                       /* [n_kv_heads][total_q][max_k] */
    enum dtype type;                                         /* bf16 or fp16. */
    const int32_t *cu_seqlens_q, *cu_seqlens_k, *cache_lens; /* cu_seqlens_k counts windows. */
    int32_t n_seqs, n_kv_heads, total_q, max_k, out_len;
    int32_t local_blocks, init_blocks, block_size, kernel_stride;
};

/* The loop order over the chosen blocks. It changes rounding only, and a device may have just one. */
enum sparse_order { SPARSE_ORDER_AUTO, SPARSE_ORDER_QUERY, SPARSE_ORDER_FSA };

/* Causal softmax attention at scale 1 / sqrt(head_dim). */
struct attend_params {
    struct activations out; /* bf16 or FP8, n_heads * head_dim wide. */
    const void *q;
    struct kv_cache cache;
    struct batch batch;
    int32_t n_heads;
    const int32_t *chosen; /* From top_blocks(), or NULL: every row is dense and sparsity is ignored. */
    struct sparsity sparsity;
    enum sparse_order order;
    void *workspace; /* attend_workspace_bytes() */
};

/* What a workspace must cover: any batch of either kind within these limits. */
struct attention_limits {
    int32_t max_prefill_rows, max_decode_rows, max_len;
    int32_t n_heads, n_kv_heads, head_dim;
    int32_t n_chosen; /* 0 for dense attention. */
    enum sparse_order order;
};

/* Sampling */

struct token_bias {
    int32_t token;
    float bias; /* -100 to 100. */
};

enum { MAX_TOKEN_BIASES = 1024 };

/* How to pick one row's token. In order: biases; repetition, then frequency and presence penalties; the mask;
 * temperature; top-k; top-p over what is left; min-p. Tokens with equal logits pass or fail a cut together. */
struct sample_row {
    uint64_t seed;
    int32_t position;       /* With the seed and a token's id, fixes that token's random draw. */
    int32_t slot;           /* Of last_tokens and token_counts; -1 touches neither. */
    int32_t forced_token;   /* The token to score and take instead of choosing one, or -1. */
    int32_t n_top_logprobs; /* 0 to MAX_TOP_LOGPROBS. */
    int32_t top_k;          /* 0 is off. */
    float temperature;      /* Below MIN_TEMPERATURE: the best token, the lowest id among equals. */
    float top_p, min_p;
    float repetition_penalty, frequency_penalty, presence_penalty; /* 1, 0, 0 leaves token_counts alone. */
    int32_t n_biases;                                              /* 0 to MAX_TOKEN_BIASES. */
    const struct token_bias *biases;                               /* Each token once. */
    const uint32_t *mask; /* Optional. Bit t % 32 of word t / 32 allows token t, and some token is allowed. */
    /* Optional, out: [vocab_size]. The row then only copies its logits there, for a later sample(). It takes
     * no token, leaves its slot alone, and of its result only `faulty` means anything. */
    float *held_logits;
};

#define MIN_TEMPERATURE 1e-5f
#define TOKEN_IN_PROMPT 0x80000000u /* In token_counts; the other bits count how often it was generated. */

/* Logprobs are those of the raw logits, and finite. */
struct sample_result {
    int32_t token; /* Always a valid id. */
    float logprob;
    int32_t faulty; /* Not 0 if a logit was NaN or infinite: the rest means nothing. */
    int32_t
        top_tokens[MAX_TOP_LOGPROBS]; /* Best first, the lowest id among equals; -1 past the vocabulary. */
    float top_logprobs[MAX_TOP_LOGPROBS];
};

struct sample_params {
    struct sample_result *results; /* Out: [n_rows]. */
    int32_t *last_tokens;          /* Out: [n_slots]. */
    uint32_t *token_counts;        /* In and out: [n_slots][vocab_size]. */
    struct activations logits;     /* fp32; may be overwritten. */
    const struct sample_row *rows; /* [n_rows] */
    int32_t n_rows, vocab_size;
    bool logits_by_slot; /* A row's logits are row `slot` of `logits`. */
};

enum { MAX_VOCAB_SIZE = 400000 }; /* A GPU keeps a row's logits on the chip. */
