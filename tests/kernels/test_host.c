/* What the harness itself stands on, or cannot see through a device's table: the scalar conversions, the
 * noise, and the CPU device's threads. */
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/host.h"
#include "kernels/draw.h"
#include "tests/kernels/reference.h"
#include "tests/unit/test.h"

static unsigned code_of(enum dtype type, float value)
{
    uint16_t code = 0;
    encode(type, &code, 0, value);
    return code;
}

static float value_of(enum dtype type, uint16_t code)
{
    return decode(type, &code, 0);
}

/* Every finite code has the value that its fields say, and every boundary between two lies at their mean. */
static void check_format(enum dtype type, int n_mantissa_bits, int bias, unsigned largest)
{
    const unsigned sign = dtype_size_bytes(type) == 1 ? 0x80 : 0x8000, one = 1u << n_mantissa_bits;
    for (unsigned code = 0; code <= largest; code++) {
        const int exponent = code / one;
        const float value =
            ldexp(code % one + (exponent ? one : 0), MAX(exponent, 1) - bias - n_mantissa_bits);
        assert_true(value_of(type, code) == value && value_of(type, code | sign) == -value);
        assert_int_equal(code_of(type, value), code);
        assert_int_equal(code_of(type, -value), code | sign);
        if (code == largest)
            break;
        const float middle = ((double)value + value_of(type, code + 1)) / 2;
        assert_int_equal(code_of(type, nextafterf(middle, 0)), code);
        assert_int_equal(code_of(type, middle), code + code % 2);
        assert_int_equal(code_of(type, nextafterf(middle, INFINITY)), code + 1);
    }
    const bool has_nan = largest + 1 < sign;
    assert_int_equal(!!isnan(value_of(type, code_of(type, NAN))), has_nan);
    assert_int_equal(!!isnan(value_of(type, code_of(type, float_from_bits(0xff800001)))), has_nan);
}

TEST(bf16_rounds_to_nearest_even)
{
    check_format(DTYPE_BF16, 7, 127, 0x7f7f);
    assert_true(bf16_to_float(bf16_from_float(3.4e38f)) == INFINITY);
}

TEST(fp16_rounds_to_nearest_even_and_overflows)
{
    check_format(DTYPE_F16, 10, 15, 0x7bff);
    assert_true(f16_to_float(f16_from_float(65519)) == 65504);
    assert_true(f16_to_float(f16_from_float(65520)) == INFINITY);
    assert_true(f16_to_float(f16_from_float(-1e30f)) == -INFINITY);
}

TEST(fp8_rounds_to_nearest_even_and_saturates)
{
    check_format(DTYPE_FP8, 3, 7, 0x7e);
    assert_true(fp8_to_float(fp8_from_float(470)) == FP8_MAX);
    assert_true(fp8_to_float(fp8_from_float(-INFINITY)) == -FP8_MAX);
}

TEST(e3m4_rounds_to_nearest_even_and_saturates)
{
    check_format(DTYPE_E3M4, 4, 3, 0x7f);
    assert_true(e3m4_to_float(e3m4_from_float(31.6f)) == E3M4_MAX);
    assert_true(e3m4_to_float(e3m4_from_float(-INFINITY)) == -E3M4_MAX);
}

TEST(noise_has_a_gumbel_tail_within_its_bounds)
{
    enum { N_POSITIONS = 32, VOCAB = 1 << 17, N_THRESHOLDS = 12 };
    int n_above[N_THRESHOLDS] = {0};
    for (int32_t position = 0; position < N_POSITIONS; position++) {
        const uint64_t key = draw_key(0, position);
        for (int32_t token = 0; token < VOCAB; token++) {
            const float noise = draw_gumbel(key, token);
            if (!(noise >= GUMBEL_MIN && noise <= GUMBEL_MAX && noise <= draw_gumbel_bound(key, token)))
                fail_msg("token %d at position %d has noise %g", token, position, noise);
            for (int x = 0; x < N_THRESHOLDS && noise > x; x++)
                n_above[x]++;
        }
    }
    for (int x = 0; x < N_THRESHOLDS; x++) {
        const double mean = -expm1(-exp(-x)) * N_POSITIONS * VOCAB;
        assert_in_range(n_above[x], mean - 4 * sqrt(mean), mean + 4 * sqrt(mean));
    }
}

static void count_visit(const void *context, int64_t index)
{
    int *const *visits = context;
    (*visits)[index]++;
    if (index == 3)
        sched_yield(); /* So that the other threads get to claim tasks, even on one core. */
}

TEST(pool_runs_each_task_once)
{
    enum { MAX_TASKS = 20 };
    struct pool *pool = pool_new(4);
    assert_non_null(pool);
    for (int round = 0; round < 500; round++) {
        int counts[MAX_TASKS] = {0}, *visits = counts;
        pool_run(pool, count_visit, &visits, round % MAX_TASKS);
        for (int i = 0; i < MAX_TASKS; i++)
            assert_int_equal(counts[i], i < round % MAX_TASKS);
    }
    pool_free(pool);
}

TEST(threads_follow_the_environment_then_the_affinity_mask)
{
    cpu_set_t saved, one;
    assert_int_equal(sched_getaffinity(0, sizeof saved, &saved), 0);
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    setenv("OMP_NUM_THREADS", "5,2", 1);
    assert_int_equal(host_n_threads(), 5);
    setenv("OMP_NUM_THREADS", "many", 1);
    assert_int_equal(host_n_threads(), 1);
    unsetenv("OMP_NUM_THREADS");
    assert_int_equal(host_n_threads(), 1);
    assert_int_equal(sched_setaffinity(0, sizeof saved, &saved), 0);
}

/* The vector code has its own way to widen, and must not turn NaN into a number. */
TEST(loops_widen_every_code_as_the_scalar_functions_do)
{
    struct device *opened;
    struct error err;
    assert_int_equal(cpu_device_open(&opened, &err), 0);
    const struct cpu_loops *tables[] = {&cpu_loops_portable, ((struct cpu_device *)opened)->loops};
    opened->ops->close(opened);

    enum { N_CODES = 1 << 16 };
    static const enum dtype types[] = {DTYPE_BF16, DTYPE_F16, DTYPE_FP8, DTYPE_E3M4};
    static uint16_t codes[N_CODES];
    static float got[N_CODES];
    for (int i = 0; i < N_CODES; i++)
        codes[i] = i;
    for (size_t t = 0; t < ARRAY_LEN(tables) * ARRAY_LEN(types); t++) {
        const enum dtype type = types[t % ARRAY_LEN(types)];
        tables[t / ARRAY_LEN(types)]->widen(got, codes, type, N_CODES, 1);
        for (int i = 0; i < N_CODES; i++)
            assert_true(isnan(decode(type, codes, i)) ? isnan(got[i]) : got[i] == decode(type, codes, i));
    }
}

/* The other tests run only the best loops, so this one holds AVX2's where there is AVX-512. */
TEST(products_with_4bit_weights_have_the_same_bits_in_avx2_and_avx512)
{
#ifdef __x86_64__
    if (cpu_best_loops() != &cpu_loops_avx512)
        skip();
    enum { N_ROWS = 7 };
    static float a[N_ROWS][MAX_DEPTH], out[2][N_ROWS][MAX_DEPTH];
    static char panel[2 * PANEL_CODE_BYTES];
    for (size_t i = 0; i < sizeof panel; i++) /* As scales of any format, these bytes are finite. */
        panel[i] = (char)(i < PANEL_CODE_BYTES ? draw_bits(1, i) : 0x30 + draw_bits(1, i) % 16);
    for (int i = 0; i < N_ROWS * MAX_DEPTH; i++)
        a[i / MAX_DEPTH][i % MAX_DEPTH] = draw_tail(2, i);
    for (enum weight_format format = WEIGHTS_INT4_G128; format <= WEIGHTS_MXFP4; format++) {
        for (int n_rows = 1; n_rows <= N_ROWS; n_rows++) {
            memset(out, 0, sizeof out);
            cpu_loops_avx2.multiply_4bit(&(struct product_4bit){out[0], a, panel, format, n_rows});
            cpu_loops_avx512.multiply_4bit(&(struct product_4bit){out[1], a, panel, format, n_rows});
            assert_true(out[0][n_rows - 1][STRIP - 1] != 0);
            assert_memory_equal(out[0], out[1], sizeof out[0]);
        }
    }
#else
    skip();
#endif
}

/* As systemd lays out a service with MemoryMax= in a slice with limits of its own. NULL is a folder. */
TEST(the_limits_are_the_tightest_of_the_own_cgroup_and_those_above)
{
    static const char *const files[][2] = {
        {"cgroup", "1:name=other:/elsewhere\n0::/slice/service\n"},
        {"memory.max", "max\n"},
        {"slice", NULL},
        {"slice/cpu.max", "250000 100000\n"},
        {"slice/memory.max", "9000\n"},
        {"slice/memory.stat", "anon 7000\nfile 1000\n"},
        {"slice/service", NULL},
        {"slice/service/cpu.max", "max 100000\n"},
        {"slice/service/memory.max", "4000\n"},
        {"slice/service/memory.stat", "anon 500\n"},
    };
    char root[] = "/tmp/skimd-cgroup-XXXXXX", paths[ARRAY_LEN(files)][128];
    assert_non_null(mkdtemp(root));
    for (size_t i = 0; i < ARRAY_LEN(files); i++) {
        snprintf(paths[i], sizeof paths[i], "%s/%s", root, files[i][0]);
        FILE *file = files[i][1] ? fopen(paths[i], "w") : NULL;
        assert_true(file ? fputs(files[i][1], file) >= 0 && fclose(file) == 0 : mkdir(paths[i], 0700) == 0);
    }
    const struct cgroup_limits limits = host_cgroup_limits(paths[0], root);
    const struct cgroup_limits outside = host_cgroup_limits("/nonexistent", root);
    for (size_t i = ARRAY_LEN(files); i-- > 0;)
        remove(paths[i]);
    rmdir(root);
    assert_memory_equal(&limits, (&(struct cgroup_limits){3, 4000, 2000}), sizeof limits);
    assert_true(outside.n_cpus == INT64_MAX && outside.total_bytes == INT64_MAX);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bf16_rounds_to_nearest_even),
        cmocka_unit_test(fp16_rounds_to_nearest_even_and_overflows),
        cmocka_unit_test(fp8_rounds_to_nearest_even_and_saturates),
        cmocka_unit_test(e3m4_rounds_to_nearest_even_and_saturates),
        cmocka_unit_test(noise_has_a_gumbel_tail_within_its_bounds),
        cmocka_unit_test(pool_runs_each_task_once),
        cmocka_unit_test(threads_follow_the_environment_then_the_affinity_mask),
        cmocka_unit_test(products_with_4bit_weights_have_the_same_bits_in_avx2_and_avx512),
        cmocka_unit_test(the_limits_are_the_tightest_of_the_own_cgroup_and_those_above),
        cmocka_unit_test(loops_widen_every_code_as_the_scalar_functions_do),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
