/* sequences: feeds a few sequences to an operation that keeps state, as the engine would. */
#pragma once
#include "tests/kernels/harness.h"

enum { MAX_SEQUENCES = 4 };

/* Each has a prompt and then n_decoded more tokens. Tokens are numbered through all sequences. */
struct sequences {
    int32_t prompts[MAX_SEQUENCES]; /* A 0 ends them. */
    int32_t n_decoded;
};

int32_t count_sequences(const struct sequences *all);
int32_t first_token(const struct sequences *all, int32_t seq); /* One past the last gives the total. */
int32_t count_pages(const struct sequences *all);

/* tokens[row] is the number of the token in each row. The memory that it takes is freed when it returns. */
typedef void batch_visitor(void *context, const struct batch *batch, const int32_t *tokens);

/* Takes all sequences at once or else one after another, their prompts in chunks of at most chunk_rows.
 * Slots below MAX_SEQUENCES and pages are dealt out at random. */
void feed(const struct sequences *all, bool together, int32_t chunk_rows, batch_visitor *visit,
          void *context);

/* The batch's rows of a table of all tokens, on the device; and the way back, which wants finite values. */
void *gather_rows(const float *table, int32_t width, enum dtype type, const int32_t *tokens, int32_t n_rows);
void scatter_rows(float *table, int32_t width, enum dtype type, const int32_t *tokens, int32_t n_rows,
                  const void *rows);

/* Standard normal times `deviation`, rounded to the type. */
float *normal_values(size_t n, float deviation, enum dtype type);
