/* operands: activations and weights on the device, made from host values and compared with expected ones. */
#pragma once
#include "tests/kernels/harness.h"
#include "tests/kernels/reference.h"

const char *dtype_name(enum dtype type);
const char *kind_name(enum row_kind kind);
const char *product_name(enum weight_format format, enum dtype input_type);

/* Normal values whose deviation, about `deviation`, differs from each row and group to the next. */
float *random_rows(int32_t n_rows, int32_t width, float deviation);
float *random_floats(int32_t n, float low, float high);

/* Poisoned, with spare columns. */
struct activations activations_new(const char *label, enum dtype type, int32_t n_rows, int32_t width);

/* Replaces the values, [n_rows][width], with what they were rounded to. */
struct activations activations_upload(const char *label, enum dtype type, float *values, int32_t n_rows,
                                      int32_t width);

/* [n_rows][width], scales applied. Fails unless all are finite, and all past the last group is untouched. */
float *activations_download(const char *label, const struct activations *a, int32_t n_rows, int32_t width);

/* Compares a row that was stored as `type` with its expected values. In FP8 the scale is checked too. */
void expect_row(const char *label, int32_t row, enum dtype type, const float *got,
                const struct expected *wanted, int32_t width);
void expect_same_row(const char *label, int32_t row, const float *got, const float *wanted, int32_t width);

/* Blocks differ in size, and outputs are about as large as inputs. FP8 has scales. */
struct matrix random_matrix(enum dtype type, int32_t n, int32_t k, bool with_row_scales);

/* Skips the case if the device has no such weights. */
struct weights weights_new(enum dtype type, int32_t n, int32_t k, bool with_row_scales);
void weights_pack(const struct weights *dst, const struct matrix *src, int32_t dst_block,
                  int32_t dst_block_stride);
struct weights weights_upload(const struct matrix *src);

/* 4-bit weights. It skips the case if the device has none of this format. Only INT4 is ever reordered. */
struct weights weights_4bit_new(enum weight_format format, int32_t n, int32_t k, bool is_reordered);

enum scale_draw {
    SCALES_USUAL,   /* Outputs are about as large as inputs. */
    SCALES_SHORT,   /* The same, and every weight is exact in bf16. */
    SCALES_EXTREME, /* From 0 to the largest. */
};

/* Packs n random rows into dst as weights_pack() does, and returns their values in fp32. */
struct matrix weights_4bit_draw(const struct weights *dst, int32_t n, int32_t dst_block,
                                int32_t dst_block_stride, enum scale_draw scales);

bool multiplies(enum weight_format format, enum dtype input_type); /* Whether the device has this product. */

/* Whether the device may round such weights to bf16, after their scales. */
bool rounds_weights(enum weight_format format, enum row_kind kind);

/* Whether the device rounds an FP8 block's scale to bf16, and then its product with each code. */
bool rounds_fp8_weights(void);

/* An output's weights, with those roundings. */
void read_weight_row(double *out, const struct matrix *w, int32_t row);
