/* Products of fp32 matrices of any shape and order, and BDH's latent vectors. */
#pragma once
#include <math.h>

#include "kernels/cpu/cpu.h"
#include "kernels/numeric.h"

/* Element (k, column) is at data[k * depth_stride + column * column_stride]. */
struct right_side {
    const float *data;
    size_t depth_stride, column_stride;
    int32_t depth;
    int n_columns; /* Only the first STRIP count. */
};

/* out[r][0 .. STRIP) += rows[r] * b, for at most PAGE_TOKENS rows. A row's result depends on no other. */
static inline void add_product(const struct cpu_loops *loops, float (*out)[MAX_DEPTH],
                               const float *const *rows, int n_rows, struct right_side b)
{
    CACHE_ALIGNED float left[PAGE_TOKENS][MAX_DEPTH], right[MAX_DEPTH][STRIP];
    const int n_columns = MIN(b.n_columns, STRIP);
    for (int32_t first = 0; first < b.depth; first += MAX_DEPTH) {
        const int depth = MIN(b.depth - first, MAX_DEPTH);
        for (int r = 0; r < n_rows; r++)
            memcpy(left[r], rows[r] + first, depth * sizeof(float));
        for (int k = 0; k < depth; k++) {
            const float *from = b.data + (first + k) * b.depth_stride;
            for (int column = 0; column < n_columns; column++)
                right[k][column] = from[column * b.column_stride];
            memset(right[k] + n_columns, 0, (STRIP - n_columns) * sizeof(float));
        }
        loops->multiply(&(struct product){.out = out,
                                          .a = left,
                                          .b = right,
                                          .b_type = DTYPE_F32,
                                          .n_rows = n_rows,
                                          .depth = depth,
                                          .scale = 1});
    }
}

static inline float *floats_at(const struct heads *vectors, int32_t row, int32_t head)
{
    return (float *)vectors->data + (size_t)row * vectors->row_stride + (size_t)head * vectors->head_stride;
}

/* All heads of a row. out.row_stride is not used. */
void rotate_latent_row(struct heads out, const struct latents *from, int32_t row, int32_t position);
