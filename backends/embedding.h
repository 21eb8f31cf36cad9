/* embedding: the two ends of a decoder. The embedding starts the residual stream from the tokens, and the head
 * turns it into logits. Only a draft's head is ever quantised. */
#pragma once
#include "backends/backend.h"

struct embedding_config {
    const char *module, *head_module;
    int32_t vocab_size, hidden_size;
    bool tied; /* A checkpoint may store either table for both. One that stores both is taken at its word. */

    float scale;       /* Multiplies a token's row. */
    float norm_eps;    /* If not 0, the row is RMS-normalised, without a weight. */
    float logit_scale; /* Multiplies the logits. */
    float logit_cap;   /* If not 0, the logits then become cap * tanh(logit / cap). */

    /* A draft uses another model's embedding for each table that its checkpoint lacks, and may have fewer logits. */
    const struct sublayer *lender;
    int32_t n_logits;
    bool has_own_head; /* Whatever the checkpoint has: random weights have none. */
};

struct sublayer *embedding_new(const struct embedding_config *config);

/* Makes it use the lender for both tables. */
void embedding_borrow(struct sublayer *embedding, const struct sublayer *lender);

/* Makes a borrower in the same checkpoint load the head again, to quantise it, unless the lender's is 4-bit. */
void embedding_copy_head(struct sublayer *embedding);

/* The embedding holds both tables, and must outlive the head. */
struct sublayer *head_new(const struct sublayer *embedding);
