/* scene: sequences in a paged cache with shuffled pages and slots, and the steps that advance them. */
#pragma once
#include "tests/kernels/operands.h"

struct layer;

/* Writes a token's bf16 projections: [n_heads][head_dim] unless q is NULL, and [n_kv_heads][head_dim] twice.
 */
typedef void token_source(const struct layer *layer, int32_t seq, int32_t position, uint16_t *q, uint16_t *k,
                          uint16_t *v);

struct layer {
    int32_t group, n_kv_heads, head_dim;
    bool rope, qk_norm, fp8_out, gated;
    int32_t n_unrotated;
    float sharpness;          /* The logits' deviation, if not 1. Use it without rope and qk_norm. */
    struct sparsity sparsity; /* n_chosen is 0 for dense attention. */
    int32_t window;           /* A step's page table then leads astray wherever a page lies behind it. */
    enum sparse_order order;
    int32_t max_len;       /* What batches claim, if it is more than they need. */
    int32_t n_spare_pages; /* Beyond the few that are always left poisoned. */
    token_source *source;  /* NULL for random tokens, which depend on (seq, position) alone. */
    const void *source_data;
    enum kv_format kv_format;
    bool sinks, v_norm, v_is_k;
    bool shares_pages; /* Each step's tokens are first cached as if by another layer. */
};

struct scene {
    struct layer layer;
    int32_t n_heads, n_seqs, n_pages;
    const int32_t *lengths, *slots; /* slots[n_seqs] is for padding rows. */
    const int32_t *page_table;      /* On the host. */
    int32_t n_slots, poisoned_page;
    float *q_norm, *k_norm, *v_norm, *inv_freq, *sinks;
    struct prepare_params prepare; /* All that stays the same from step to step. */
    struct head_history *history;  /* [n_seqs][n_kv_heads], by the reference. */
};

enum { PADDING = -1 };

/* Rows for the positions [first, first + n_rows) of a sequence, or one PADDING row. Decode rows are a run. */
struct span {
    int32_t seq, first, n_rows;
};

struct step {
    const struct scene *scene;
    struct batch batch;
    int32_t *seqs, *positions; /* [n_rows], on the host. */
    void *q, *scores;
    int32_t score_stride;
    int32_t *chosen;
};

/* `lengths` are those that the sequences will reach. The cache starts empty. */
struct scene *scene_new(const struct layer *layer, const int32_t *lengths, int32_t n_seqs);

/* Caches the first n_tokens of a sequence as prefill rows. */
void scene_fill(const struct scene *scene, int32_t seq, int32_t n_tokens);

/* Uploads a batch and runs nothing. */
struct step step_new(const struct scene *scene, enum row_kind kind, const struct span *spans,
                     int32_t n_spans);
bool step_is_sparse(const struct step *step, int32_t row);

/* Each runs the operation of its name on what the ones before it left in the step. */
void step_prepare(struct step *step);
void step_score_blocks(struct step *step);
void step_top_blocks(struct step *step);
float *step_attend(const struct step *step);       /* [n_rows][n_heads * head_dim], on the host. */
float *step_prepare_and_attend(struct step *step); /* Every row is dense. */
float *step_select_and_attend(struct step *step);

/* On the host. */
uint16_t *step_download_scores(const struct step *step);
int32_t *step_download_chosen(const struct step *step);

/* The gate of one of a row's outputs, before the sigmoid. */
float step_gate(const struct step *step, int32_t row, int32_t column);

/* What prepare() should make of a row's queries: [n_heads][head_dim]. */
void step_expect_queries(struct expected *q, const struct step *step, int32_t row);
