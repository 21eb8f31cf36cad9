/* The installed library's interface, on $SKIMD_TEST_DEVICE. The kernels behind it have tests of their own, and
 * tests/bench/test_nsa_module.py checks the values of its NSA layer. */
#include "base/macros.h"
#include "kernels/numeric.h"
#include "kernels/public/skim.h"
#include "tests/unit/test.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { M = 131, N = 256, K = 384, GROUP = 128, SCALE_ROWS = ROUND_UP(M, GROUP) };

static const char *device_name;
static struct skim_device *device;
static void *allocations[64];
static size_t n_allocations;

static void expect_success(int rc)
{
    if (rc != 0)
        fail_msg("%s", skim_error());
}

static void expect_refusal(int rc, const char *words)
{
    if (rc != -EINVAL || !strstr(skim_error(), words))
        fail_msg("wanted '%s', got %d and '%s'", words, rc, skim_error());
}

/* `host` may be NULL. */
static void *on_device(const void *host, size_t size_bytes)
{
    assert_true(n_allocations < ARRAY_LEN(allocations));
    void **memory = &allocations[n_allocations++];
    expect_success(skim_alloc(memory, device, size_bytes));
    if (host)
        expect_success(skim_upload(device, *memory, host, size_bytes));
    return *memory;
}

/* FP8 holds these exactly, and each group of 128 has its largest. */
static float pattern(int row, int column)
{
    static const float values[] = {448, -224, 56, 0, -448, 112, 28};
    return values[(row * 3 + column + column / 5) % ARRAY_LEN(values)];
}

static float in_scale(int row, int column)
{
    return ldexpf(1, -8 - (row + column / GROUP) % 3);
}

static float weight_scale(int row, int column)
{
    return ldexpf(1, -8 - (2 * (row / GROUP) + column / GROUP) % 4);
}

static struct skim_weights *new_weights(enum skim_type type)
{
    static float wide[N][K], scales[N / GROUP][K / GROUP];
    static uint8_t narrow[N][K];
    for (int i = 0; i < N; i++) {
        for (int j = 0; j < K; j++) {
            narrow[i][j] = fp8_from_float(pattern(i, j));
            scales[i / GROUP][j / GROUP] = weight_scale(i, j);
            wide[i][j] = pattern(i, j) * weight_scale(i, j);
        }
    }
    const struct skim_weights_params params = {
        .size_bytes = sizeof params,
        .data = type == SKIM_F32 ? on_device(wide, sizeof wide) : on_device(narrow, sizeof narrow),
        .scales = type == SKIM_F32 ? NULL : on_device(scales, sizeof scales),
        .n = N,
        .k = K,
        .type = type,
    };
    struct skim_weights *weights = NULL;
    expect_success(skim_weights_new(&weights, device, &params));
    return weights;
}

static struct skim_gemm_params quantize_input(void)
{
    static uint16_t in[M][K];
    for (int i = 0; i < M; i++)
        for (int j = 0; j < K; j++)
            in[i][j] = bf16_from_float(pattern(i, j) * in_scale(i, j));
    static float scales[K / GROUP][SCALE_ROWS];
    const struct skim_quantize_params params = {
        .size_bytes = sizeof params,
        .out = on_device(NULL, (size_t)M * K),
        .out_scales = on_device(NULL, sizeof scales),
        .in = on_device(in, sizeof in),
        .m = M,
        .k = K,
    };
    expect_success(skim_quantize_fp8(device, &params));
    expect_success(skim_download(device, scales, params.out_scales, sizeof scales));
    assert_float_equal(scales[2][M - 1], in_scale(M - 1, 2 * GROUP), 1e-8);
    return (struct skim_gemm_params){
        .size_bytes = sizeof(struct skim_gemm_params),
        .out = on_device(NULL, sizeof(float[M][N])),
        .in = params.out,
        .in_scales = params.out_scales,
        .m = M,
        .out_type = SKIM_F32,
    };
}

static void expect_product(const struct skim_gemm_params *params)
{
    static union {
        float wide[M][N];
        uint16_t narrow[M][N];
    } out;
    memset(&out, 0xff, sizeof out);
    expect_success(skim_upload(device, params->out, &out, sizeof out));
    expect_success(skim_gemm_fp8(device, params));
    expect_success(skim_download(device, &out, params->out, sizeof out));
    for (int i = 0; i < M; i++) {
        for (int j = 0; j < N; j++) {
            double sum = 0, size = 0;
            for (int k = 0; k < K; k++) {
                double term = pattern(i, k) * in_scale(i, k) * pattern(j, k) * weight_scale(j, k);
                sum += term;
                size += fabs(term);
            }
            float got = params->out_type == SKIM_F32   ? out.wide[i][j]
                        : params->out_type == SKIM_F16 ? f16_to_float(out.narrow[i][j])
                                                       : bf16_to_float(out.narrow[i][j]);
            if (!(fabs(got - sum) <= size / 128))
                fail_msg("out[%d][%d] is %g, not %g", i, j, got, sum);
        }
    }
}

TEST(the_gemm_applies_both_kinds_of_scale)
{
    struct skim_gemm_params params = quantize_input();
    for (enum skim_type type = SKIM_F32; type <= SKIM_FP8_E4M3; type++) {
        struct skim_weights *weights = new_weights(type);
        params.weights = weights;
        for (params.schedule = 0; params.schedule <= SKIM_GEMM_SPLIT_K; params.schedule++)
            for (params.out_type = SKIM_BF16; params.out_type <= SKIM_F32; params.out_type++)
                expect_product(&params);
        skim_weights_free(weights);
    }
}

TEST(pooling_takes_each_sequence_by_itself)
{
    enum { N_QUERIES = 2, MAX_K = 8, OUT_LEN = 5 };
    static const float scores[N_QUERIES][MAX_K] = {{1, 2, 3, 9, 4, 5, 7, 6}, {1, 2, 8, 3, 4, 99, 99, 99}};
    static const float wanted[N_QUERIES][OUT_LEN] = {{INFINITY, 9, 9, 7, INFINITY},
                                                     {INFINITY, 8, 4, INFINITY, -INFINITY}};
    uint16_t in[N_QUERIES][MAX_K], out[N_QUERIES][OUT_LEN];
    for (int i = 0; i < N_QUERIES * MAX_K; i++)
        in[i / MAX_K][i % MAX_K] = f16_from_float(scores[i / MAX_K][i % MAX_K]);
    const struct skim_max_pooling_params params = {
        .size_bytes = sizeof params,
        .out = on_device(NULL, sizeof out),
        .score = on_device(in, sizeof in),
        .cu_seqlens_q = on_device((int32_t[]){0, 1, 2}, sizeof(int32_t[3])),
        .cu_seqlens_k = on_device((int32_t[]){0, 8, 13}, sizeof(int32_t[3])),
        .cache_lens = on_device((int32_t[]){4 * 32, 3 * 32}, sizeof(int32_t[2])),
        .type = SKIM_F16,
        .n_seqs = 2,
        .n_heads = 1,
        .total_q = N_QUERIES,
        .max_k = MAX_K,
        .out_len = OUT_LEN,
        .init_blocks = 1,
        .block_size = 32,
        .kernel_stride = 16,
    };
    expect_success(skim_max_pooling_1d_varlen(device, &params));
    expect_success(skim_download(device, out, params.out, sizeof out));
    for (int i = 0; i < N_QUERIES * OUT_LEN; i++)
        assert_int_equal(out[i / OUT_LEN][i % OUT_LEN], f16_from_float(wanted[i / OUT_LEN][i % OUT_LEN]));

    struct skim_max_pooling_params bad = params;
    bad.kernel_stride = 0;
    expect_refusal(skim_max_pooling_1d_varlen(device, &bad), "kernel_stride is 0");
    bad.kernel_stride = 12;
    expect_refusal(skim_max_pooling_1d_varlen(device, &bad),
                   "block_size is 32, but must be a multiple of 12");
    bad.type = SKIM_F32;
    expect_refusal(skim_max_pooling_1d_varlen(device, &bad), "must be SKIM_BF16 or SKIM_F16");
}

TEST(a_bad_gemm_is_refused_by_name)
{
    struct skim_weights *weights = NULL;
    struct skim_weights_params shape = {
        .size_bytes = sizeof shape, .data = on_device(NULL, 16), .n = 100, .k = K};
    expect_refusal(skim_weights_new(&weights, device, &shape), "n is 100");
    shape.n = N;
    expect_refusal(skim_weights_new(&weights, device, &shape), "type is 0");
    shape.type = SKIM_FP8_E4M3;
    expect_refusal(skim_weights_new(&weights, device, &shape), "scales is NULL");
    assert_null(weights);

    struct skim_gemm_params params = quantize_input();
    expect_refusal(skim_gemm_fp8(device, &params), "weights is NULL");
    params.weights = weights = new_weights(SKIM_F32);
    struct skim_device *other = NULL;
    expect_success(skim_device_open(&other, device_name));
    expect_refusal(skim_gemm_fp8(other, &params), "another device");
    skim_device_close(other);
    params.m = 0;
    expect_refusal(skim_gemm_fp8(device, &params), "m is 0");
    params.in = (const char *)params.in + 8;
    expect_refusal(skim_gemm_fp8(device, &params), "in must start at a multiple of 16");
    skim_weights_free(weights);
}

TEST(a_later_header_works_until_it_uses_a_later_field)
{
    struct skim_weights *weights = new_weights(SKIM_FP8_E4M3);
    struct {
        struct skim_gemm_params known;
        int64_t later;
    } params = {.known = quantize_input()};
    params.known.weights = weights;
    params.known.size_bytes = sizeof params;
    expect_product(&params.known);
    params.later = 1;
    expect_refusal(skim_gemm_fp8(device, &params.known), "update the library");
    params.known.size_bytes = 0;
    expect_refusal(skim_gemm_fp8(device, &params.known), "size_bytes is 0");
    skim_weights_free(weights);
}

TEST(a_bad_nsa_layer_is_refused_by_name)
{
    static const float inv_freq[32];
    struct skim_nsa_config config = {
        .size_bytes = sizeof config,
        .cu_seqlens = (int32_t[]){0, 70},
        .inv_freq = inv_freq,
        .n_seqs = 1,
        .type = SKIM_BF16,
        .hidden_size = 64,
        .n_heads = 1,
        .n_kv_heads = 1,
        .head_dim = 96,
        .window_tokens = 16,
        .window_stride = 16,
        .block_tokens = 16,
        .topk = (INT64_C(1) << 32) + 2,
        .local_blocks = 1,
        .sliding_keys = 8,
        .mean_pooling = 1,
    };
    struct skim_nsa *nsa = NULL;
    expect_refusal(skim_nsa_new(&nsa, device, &config), "topk is 4294967298");
    config.topk = 2;
    expect_refusal(skim_nsa_new(&nsa, device, &config), "head_dim is 96");
    config.head_dim = 64;
    expect_success(skim_nsa_new(&nsa, device, &config));
    void *some = on_device(NULL, 16);
    const struct skim_nsa_parameters whole = {.size_bytes = sizeof whole, some, some, some, some, some},
                                     empty = {.size_bytes = sizeof empty};
    const struct skim_nsa_pass pass = {sizeof pass, &whole, some, some, some};
    expect_refusal(skim_nsa_forward(nsa, &pass, NULL), "y is NULL");
    expect_refusal(skim_nsa_backward(nsa, &pass, some, some, &empty), "gradients: proj_q is NULL");
    skim_nsa_free(nsa);
}

TEST(devices_and_memory_fail_with_a_cause)
{
    struct skim_device *other = NULL;
    expect_refusal(skim_device_open(&other, "cuda:-1"), "name cpu, cuda or cuda:N");
    assert_true(skim_device_open(&other, "cuda:999") < 0 && !other);
    void *memory = NULL;
    assert_int_equal(skim_alloc(&memory, device, SIZE_MAX), -ENOMEM);
    assert_int_equal(skim_device_stream(device) == NULL, strcmp(device_name, "cpu") == 0);
    assert_string_equal(skim_version(), SKIMD_VERSION);
}

static int open_device(void **state __attribute__((unused)))
{
    device_name = getenv("SKIMD_TEST_DEVICE");
    device_name = device_name ? device_name : "cpu";
    expect_success(skim_device_open(&device, device_name));
    return 0;
}

static int close_device(void **state __attribute__((unused)))
{
    while (n_allocations > 0)
        skim_free(device, allocations[--n_allocations]);
    skim_device_close(device);
    return 0;
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_gemm_applies_both_kinds_of_scale),
        cmocka_unit_test(pooling_takes_each_sequence_by_itself),
        cmocka_unit_test(a_bad_gemm_is_refused_by_name),
        cmocka_unit_test(a_later_header_works_until_it_uses_a_later_field),
        cmocka_unit_test(a_bad_nsa_layer_is_refused_by_name),
        cmocka_unit_test(devices_and_memory_fail_with_a_cause),
    };
    return cmocka_run_group_tests(tests, open_device, close_device);
}
