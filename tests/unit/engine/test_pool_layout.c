/* The sizes of the page pools, for models with and without windows. */
#include "server/engine/cache/pool_layout.h"
#include "tests/unit/test.h"

#define GIB 0x1p30

enum { MIB = 1 << 20, CONTEXT = 131072, CONTEXT_PAGES = CONTEXT / PAGE_TOKENS, STEP_PAGES = 128 };

static const struct cache_layout dense = {{{.kind = CACHE_FULL, .unit_size_bytes = MIB}}, 1};
static const struct cache_layout windowed = {{{.kind = CACHE_WINDOW, .window = 4096, .unit_size_bytes = MIB}},
                                             1};
/* The windowed layers cost ten times as much as the full ones, and a row needs 17 pages of them. */
static const struct cache_layout mixed = {
    {{.kind = CACHE_STATE, .unit_size_bytes = MIB},
     {.kind = CACHE_FULL, .unit_size_bytes = MIB},
     {.kind = CACHE_WINDOW, .window = 1024, .unit_size_bytes = (size_t)10 * MIB}},
    3};

static struct pool_layout plan(const struct cache_layout *cache, int32_t n_seqs, int64_t n_tokens,
                               double spare_bytes)
{
    const struct engine_limits limits = {.max_model_len = CONTEXT,
                                         .max_num_seqs = n_seqs,
                                         .max_num_batched_tokens = STEP_PAGES * PAGE_TOKENS,
                                         .kv_cache_tokens = n_tokens};
    return pool_layout_plan(cache, &limits, spare_bytes);
}

TEST(a_lone_pool_takes_the_flag_or_all_the_memory)
{
    assert_int_equal(plan(&dense, 8, 100, GIB).pools[0].n_pages, 2);
    assert_int_equal(plan(&dense, 8, 0, GIB + 1).pools[0].n_pages, 1024);
    assert_int_equal(plan(&dense, 8, 0, -GIB).pools[0].n_pages, 0);
    assert_int_equal(plan(&windowed, 8, 8192, GIB).pools[0].n_pages, 128);
    assert_int_equal(plan(&windowed, 8, 0, GIB).pools[0].n_pages, 1024);
}

TEST(with_windows_alone_one_window_fits_the_context)
{
    struct pool_layout layout = plan(&windowed, 8, 1024, GIB);
    assert_int_equal(layout.pools[0].n_pages, 65);
    assert_true(pool_layout_fits(&layout, CONTEXT));
    layout = plan(&windowed, 8, 0, 64.0 * MIB);
    assert_false(pool_layout_fits(&layout, CONTEXT));
}

TEST(a_window_that_spans_the_context_is_a_full_pool)
{
    const struct engine_limits limits = {
        .max_model_len = 1024, .max_num_seqs = 1, .max_num_batched_tokens = 64, .kv_cache_tokens = CONTEXT};
    struct pool_layout layout = pool_layout_plan(&mixed, &limits, GIB);
    assert_int_equal(layout.pools[1].group, 2);
    assert_int_equal(layout.pools[1].window, 0);
    assert_int_equal(layout.pools[1].n_pages, CONTEXT_PAGES);
}

TEST(beside_a_full_pool_windows_get_what_they_need)
{
    struct pool_layout layout = plan(&mixed, 8, CONTEXT, 100 * GIB);
    assert_int_equal(layout.n_pools, 2);
    assert_int_equal(layout.pools[0].n_pages, CONTEXT_PAGES);
    assert_int_equal(layout.pools[1].n_pages, 8 * 18 + STEP_PAGES + CONTEXT_PAGES / 4);
    assert_int_equal(plan(&mixed, 256, CONTEXT, 100 * GIB).pools[1].n_pages, CONTEXT_PAGES);
    assert_int_equal(plan(&mixed, 256, CONTEXT, 12 * GIB).pools[1].n_pages, 1024);
}

TEST(windows_take_half_of_the_memory_or_less_to_save_the_context)
{
    struct pool_layout layout = plan(&mixed, 256, 0, 40 * GIB);
    assert_in_range(layout.pools[0].n_pages, 20480, 20490);
    assert_in_range(layout.pools[1].n_pages, 2047, 2048);
    assert_true(pool_layout_size_bytes(&layout, &mixed) <= 40 * GIB);

    layout = plan(&mixed, 256, 0, 3.5 * GIB);
    assert_int_equal(layout.pools[0].n_pages, CONTEXT_PAGES);
    assert_int_equal(layout.pools[1].n_pages, 153);

    layout = plan(&mixed, 256, 0, 3 * GIB);
    assert_int_equal(layout.pools[1].n_pages, 18 + STEP_PAGES);
    assert_int_equal(layout.pools[0].n_pages, 3072 - 10 * (18 + STEP_PAGES));
    assert_false(pool_layout_fits(&layout, CONTEXT));
}

TEST(recurrent_state_alone_gets_a_pool_without_memory)
{
    const struct cache_layout recurrent = {{{.kind = CACHE_STATE, .unit_size_bytes = MIB}}, 1};
    struct pool_layout layout = plan(&recurrent, 8, 0, GIB);
    assert_int_equal(layout.pools[0].group, NO_CACHE_GROUP);
    assert_true(pool_layout_fits(&layout, 1 << 24));
    assert_true(pool_layout_size_bytes(&layout, &recurrent) == 0);
}

/* An H200 with 90% in use, FP8 weights and 5 GiB of activations. */
TEST(hybrids_get_room_for_their_batch_their_context_and_many_conversations)
{
    const struct {
        double weights_gib, state_mib, page_mib;
        int32_t min_seqs, min_snapshots;
    } models[] = {{35, 61, 1.25, 256, 256}, {28, 147, 4, 128, 96}}; /* Qwen3.6-35B-A3B and Qwen3.8-27B. */
    for (size_t i = 0; i < ARRAY_LEN(models); i++) {
        const double usable_bytes = (0.9 * 139 - models[i].weights_gib) * GIB,
                     state_bytes = models[i].state_mib * MIB;
        struct engine_limits limits = {.max_model_len = CONTEXT, .max_num_seqs = 256};
        pool_layout_plan_states(&limits, true, usable_bytes / state_bytes);
        assert_in_range(limits.max_num_seqs, models[i].min_seqs, 256);
        assert_true(limits.n_snapshots >= models[i].min_snapshots);
        const struct cache_layout cache = {
            {{CACHE_FULL, .unit_size_bytes = (size_t)(models[i].page_mib * MIB)}}, 1};
        const double spare_bytes =
            usable_bytes - (limits.max_num_seqs + 1 + limits.n_snapshots) * state_bytes - 5 * GIB;
        assert_true(pool_layout_plan(&cache, &limits, spare_bytes).n_nominal_pages >= 6 * CONTEXT_PAGES);
    }
}

TEST(the_host_tier_is_shared_as_the_device_is)
{
    const struct cache_plane planes[] = {
        {.size_bytes = MIB - 16}, {.size_bytes = 4}, {.size_bytes = (size_t)256 * MIB}};
    const struct cache_layout hybrid = {{{CACHE_FULL, .unit_size_bytes = MIB, planes, 2},
                                         {CACHE_STATE, .unit_size_bytes = (size_t)256 * MIB, planes + 2, 1}},
                                        2};
    struct pool_layout layout = plan(&hybrid, 8, 0, 3 * GIB);
    pool_layout_plan_host(&layout, &hybrid,
                          &(struct engine_limits){.n_snapshots = 4, .kv_offloading_gib = 8});
    assert_int_equal(layout.pools[0].host.n_units, 6 * 1024);
    assert_int_equal(layout.pools[0].host.max_transfer_units, 16);
    assert_int_equal(layout.host_snapshots.n_units, 8);
    assert_int_equal(layout.host_snapshots.max_transfer_units, 1);
    assert_int_equal(pool_layout_staging_size_bytes(&layout), 256 * MIB);
    pool_layout_plan_host(&layout, &hybrid,
                          &(struct engine_limits){.n_snapshots = 400, .kv_offloading_gib = 8});
    assert_int_equal(layout.host_snapshots.n_units, 8);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_lone_pool_takes_the_flag_or_all_the_memory),
        cmocka_unit_test(with_windows_alone_one_window_fits_the_context),
        cmocka_unit_test(a_window_that_spans_the_context_is_a_full_pool),
        cmocka_unit_test(beside_a_full_pool_windows_get_what_they_need),
        cmocka_unit_test(windows_take_half_of_the_memory_or_less_to_save_the_context),
        cmocka_unit_test(recurrent_state_alone_gets_a_pool_without_memory),
        cmocka_unit_test(hybrids_get_room_for_their_batch_their_context_and_many_conversations),
        cmocka_unit_test(the_host_tier_is_shared_as_the_device_is),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
