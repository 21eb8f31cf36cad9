/* model: a checkpoint's weights on a device, and the forward pass over them.
 *
 * A model goes through model_load(), model_reserve() and then any number of passes. It is used by whichever
 * thread has its device, except that any thread may read model_info(). */
#pragma once
#include "kernels/device.h"

struct model;

enum quantization {
    QUANTIZATION_AUTO, /* FP8 on a GPU, the checkpoint's own type on the CPU. */
    QUANTIZATION_FP8,
    QUANTIZATION_NONE, /* Activations stay in bf16, and no weight is narrowed to FP8. */
};

enum attention_choice {
    ATTENTION_AUTO, /* What the model was trained for. */
    ATTENTION_DENSE,
    ATTENTION_INFLLM_V2,
};

/* {0} asks for every default. model_load() checks the ranges. */
struct model_options {
    enum quantization quantization;
    enum attention_choice attention;
    enum sparse_order sparse_order;
    int32_t sparse_topk;   /* In blocks. 0 takes sparse_config's. */
    int32_t sparse_window; /* In tokens. 0 takes sparse_config's. */
    int32_t
        dense_len; /* Sequences stay dense until they are this long. 0: sparse wherever it drops blocks. */
    bool dummy_weights; /* Random weights, from config.json alone. */
};

enum { MAX_EOS_TOKENS = 32 };

/* generation_config.json's values, or the neutral ones in the comments. All are in their valid ranges. */
struct sampling_defaults {
    float temperature;        /* 1 */
    float top_p;              /* 1 */
    float min_p;              /* 0 */
    float repetition_penalty; /* 1 */
    int32_t top_k;            /* 0, which is off. */
};

/* Which blocks of its past a row reads. Each KV head of each sparse layer has a list of its own. */
struct block_selection {
    int32_t block_tokens;
    int32_t n_lists;         /* 0 if no layer selects blocks, and so are those below. */
    int32_t first_sparse;    /* Rows before this position read every block. */
    int32_t n_first, n_last; /* The others read so many at either end, their own among the last, ... */
    int32_t n_chosen;        /* ... and a list of so many between. */
};

static inline bool selection_is_sparse(const struct block_selection *selection, int32_t position)
{
    return selection->n_lists > 0 && position >= selection->first_sparse;
}

/* What the server needs to know. */
struct model_info {
    int32_t vocab_size;
    int32_t max_len;      /* The context that the config declares. Longer ones run, untrained. */
    int32_t first_sparse; /* A pass with no greater max_len selects no blocks. 0 if none ever does. */
    struct block_selection selection;
    int32_t eos_tokens[MAX_EOS_TOKENS]; /* Of config.json and generation_config.json, each once. */
    int32_t n_eos_tokens;
    struct sampling_defaults sampling;
    bool dummy_weights;
    char description[160]; /* For the log: "MiniCPM, 8.19B parameters, FP8, infllm-v2 attention". */
};

/* Reads a Hugging Face folder and returns once the weights are on the device, which must outlive the model.
 * On failure the message names the file and the cause. */
int model_load(struct model **out, const char *folder, struct device *device,
               const struct model_options *options, struct error *err);

/* The device must be idle. Accepts NULL. */
void model_free(struct model *model);

const struct model_info *model_info(const struct model *model);

/* Memory */

/* What later calls stay within. All are 1 or more. */
struct model_limits {
    int32_t max_prefill_rows, max_decode_rows; /* Of a pass. Padding rows count. */
    int32_t max_logit_rows;                    /* Of a model_logits() call. */
    int32_t max_len;                           /* Bounds batch.max_len. */
    int32_t n_slots;                           /* Each has a recurrent state; batches name only some. */
};

/* One page, and one slot's recurrent state, in all layers. Either may be 0. */
size_t model_page_size_bytes(const struct model *model);
size_t model_state_size_bytes(const struct model *model);

/* All that model_reserve() takes besides the pages. */
size_t model_activations_size_bytes(const struct model *model, const struct model_limits *limits);

/* Sets aside activations, workspaces and pages 0 to n_pages - 1, which the caller deals out; a scratch page
 * is one of them. It replaces an earlier reservation, so the device must be idle. Fails with -ENOMEM. */
int model_reserve(struct model *model, const struct model_limits *limits, int32_t n_pages, struct error *err);

/* Passes
 *
 * These calls only queue operations, chosen by their arguments alone, so a graph can capture them. Arrays are
 * device memory. A graph captured at some batch.max_len serves every batch that is no longer. */

/* Rows of a prefill pass whose lists of blocks are to be kept: host memory, at most max_decode_rows. */
struct watched_rows {
    const int32_t *rows;
    int32_t n_rows;
};

/* Runs every layer on the batch and appends its rows to their pages.
 * tokens [batch->n_rows] and last_tokens are those of struct embed_params. `watched` may be NULL. */
void model_forward(struct model *model, const struct batch *batch, const int32_t *tokens,
                   const int32_t *last_tokens, const struct watched_rows *watched);

/* The blocks that the last pass chose: [selection.n_lists][rows][selection.n_chosen], undefined for a dense
 * row. A decode pass keeps all its rows, at no cost, and a prefill pass copies those that are watched. */
const int32_t *model_chosen(const struct model *model);
size_t model_chosen_size_bytes(const struct model *model, int32_t n_rows);

/* The fp32 logits of rows[0 .. n_rows) of the last pass, which was of this kind. They are the caller's to
 * overwrite, and hold until the next model_logits(). It may be called again for other rows, or not at all. */
struct activations model_logits(struct model *model, enum row_kind kind, const int32_t *rows, int32_t n_rows);

/* A row at position 0 starts from an empty state, and any other from what its slot holds. */
void model_copy_state(struct model *model, int32_t to_slot, int32_t from_slot);
