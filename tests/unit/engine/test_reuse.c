/* What the cache keeps for a client that comes back, on a simulated device, for each kind of cache group. */
#include <string.h>

#include "tests/unit/engine/toy.h"
#include "tests/unit/test.h"

enum kind { FULL, WINDOWED, MIXED, RECURRENT, MIXED_AND_RECURRENT, N_KINDS };
enum { WINDOW = 2 * PAGE_TOKENS, STEP_PAGES = 2 };

struct shape {
    enum kind kind;
    int32_t n_pages, n_snapshots, n_host_units;
};

static struct toy *new_toy(struct shape shape)
{
    const bool has_state = shape.kind >= RECURRENT;
    const struct engine_limits limits = {.max_model_len = shape.n_pages * PAGE_TOKENS,
                                         .max_num_seqs = 8,
                                         .max_num_batched_tokens = STEP_PAGES * PAGE_TOKENS,
                                         .n_snapshots = has_state ? shape.n_snapshots : 0,
                                         .caches_answers = true};
    const struct host_shape host = toy_host(shape.n_host_units, 3);
    const struct pool_layout layout = {
        .pools = {{0, shape.kind == WINDOWED ? WINDOW : 0, shape.n_pages, host},
                  {1, WINDOW, shape.n_pages, host}},
        .n_pools = shape.kind == MIXED || shape.kind == MIXED_AND_RECURRENT ? 2 : 1,
        .host_snapshots = toy_host(has_state ? shape.n_host_units : 0, 1),
    };
    return toy_with_pools(limits, layout);
}

/* A prompt that ends in the middle of a page. */
static struct request *new_document(struct toy *toy, uint64_t topic, int32_t n_pages, int64_t priority)
{
    return toy_new_request(toy, topic,
                           (struct request_params){.n_prompt = n_pages * PAGE_TOKENS + 40,
                                                   .max_tokens = 1,
                                                   .priority = priority});
}

static struct request *add(struct toy *toy, struct request *request)
{
    assert_true(scheduler_add(toy->scheduler, &request, 1, 1));
    return request;
}

static int32_t pages_reused(struct toy *toy, uint64_t topic, int32_t n_pages)
{
    return toy_run_alone(toy, new_document(toy, topic, n_pages, 0));
}

/* Prefills that are cut short */

TEST(a_client_that_always_hangs_up_early_gets_there_in_the_end)
{
    for (enum kind kind = 0; kind < N_KINDS; kind++) {
        struct toy *toy = new_toy((struct shape){kind, MAX_PAGES, .n_snapshots = 2});
        for (int32_t n_done = 0; n_done < 30 * PAGE_TOKENS;) {
            struct request *request = add(toy, new_document(toy, 1, 40, 0));
            assert_true(toy_plan(toy) && toy_complete(toy) && toy_plan(toy) && toy_plan(toy));
            assert_int_equal(request->n_cached_tokens, n_done);
            n_done = request->n_planned; /* The two steps in flight count too. */
            scheduler_release(toy->scheduler, request);
            toy_drain(toy);
        }
        pages_reused(toy, 1, 40);
        assert_int_equal(toy->n_prefill_rows, 40 * PAGE_TOKENS + 40);
        toy_free(toy);
    }
}

/* The document leaves the stream one page to spare, which right guesses soon fill. */
TEST(a_preempted_prefill_keeps_its_pages)
{
    const struct engine_limits limits = {.max_model_len = MAX_LEN,
                                         .max_num_seqs = 2,
                                         .max_num_batched_tokens = PAGE_TOKENS,
                                         .max_guesses = MAX_GUESSES,
                                         .guessing = GUESS_ALWAYS};
    struct toy *toy =
        toy_with_pools(limits, (struct pool_layout){.pools = {{.n_pages = MAX_PAGES}}, .n_pools = 1});
    toy->percent_right = 100;
    struct request *stream = toy_add(toy, 1, 60, 300),
                   *document = add(toy, new_document(toy, 2, MAX_PAGES - 3, 0));
    while (scheduler_stats(toy->scheduler).n_preemptions == 0)
        assert_true(toy_advance(toy));
    assert_in_range(document->n_prefilled_tokens, PAGE_TOKENS, document->n_prompt / 2);
    toy_drain(toy);
    assert_int_equal(toy->n_prefill_rows, 60 + document->n_prompt);
    toy_check_and_release(toy, stream);
    toy_check_and_release(toy, document);
    toy_free(toy);
}

TEST(a_prefill_inherits_the_priority_of_a_request_that_waits_for_it)
{
    struct toy *toy = new_toy((struct shape){FULL, .n_pages = MAX_PAGES});
    struct request *background = add(toy, new_document(toy, 1, 20, 10));
    assert_true(toy_plan(toy) && toy_complete(toy));
    struct request *urgent = add(toy, new_document(toy, 1, 20, -10)),
                   *other = add(toy, new_document(toy, 2, 4, 0));
    while (urgent->finish ==
           FINISH_NONE) { /* Ordinary prompts keep coming, which could take the whole budget. */
        if (other->finish != FINISH_NONE) {
            toy_check_and_release(toy, other);
            other = add(toy, new_document(toy, 100 + (uint64_t)toy->n_completed, 4, 0));
        }
        assert_true(toy_plan(toy) && toy_complete(toy));
        assert_in_range(toy->n_completed, 0,
                        22); /* It has half of each step, as it would for a new document. */
    }
    assert_int_equal(background->priority, 10);
    toy_drain(toy);
    toy_check_and_release(toy, background);
    toy_check_and_release(toy, urgent);
    toy_check_and_release(toy, other);
    toy_free(toy);
}

/* Snapshots */

TEST(each_document_keeps_its_deepest_snapshot_before_any_keeps_a_second)
{
    for (int32_t n_documents = 8; n_documents < MAX_SNAPSHOTS; n_documents += 3) {
        struct toy *toy = new_toy((struct shape){RECURRENT, MAX_PAGES, .n_snapshots = MAX_SNAPSHOTS});
        for (int32_t i = 0; i < 3 * n_documents; i++)
            assert_int_equal(pages_reused(toy, (uint64_t)(i % n_documents), 5), i < n_documents ? 0 : 5);
        toy_free(toy);
    }
}

TEST(a_second_question_hits_when_finished_conversations_fill_the_snapshots)
{
    struct toy *toy = toy_with_state(2, MAX_PAGES, MAX_BUDGET, MAX_SNAPSHOTS);
    for (uint64_t topic = 0; topic < MAX_SNAPSHOTS; topic++)
        pages_reused(toy, topic, 1);
    assert_int_equal(pages_reused(toy, 100, 20), 0);
    assert_int_equal(toy_pages_reused_by_variant(toy, 100, 20, 18, 0), 16);
    toy_free(toy);
}

TEST(with_large_steps_a_prompt_is_cut_only_for_spares_that_save_more_than_a_pass)
{
    struct toy *toy = toy_with_state(2, MAX_PAGES, 8192, MAX_SNAPSHOTS);
    toy_pages_reused(toy, 1, 30);
    assert_int_equal(toy->n_planned, 3); /* To the tip, to the last page, and to the end. */
    assert_int_equal(toy_pages_reused_by_variant(toy, 1, 30, 28, 0), 0);
    toy_pages_reused(toy, 2, 60);
    assert_int_equal(toy_pages_reused_by_variant(toy, 2, 60, 58, 0), 44);
    toy_free(toy);
}

/* Each turn leaves out the last 3 tokens of the prompt before it, and the answer. Prompts end all over a page. */
TEST(agents_that_drop_their_reasoning_hit_at_every_turn_with_a_snapshot_each)
{
    enum { N_AGENTS = 6, N_DROPPED = 3 };
    struct toy *toy = new_toy((struct shape){RECURRENT, MAX_PAGES, .n_snapshots = MAX_SNAPSHOTS});
    static int32_t earlier[N_AGENTS][MAX_LEN];
    int32_t n_kept[N_AGENTS] = {0};
    for (int32_t turn = 0; turn < 8; turn++) {
        struct request *requests[N_AGENTS];
        for (int32_t i = 0; i < N_AGENTS; i++) {
            const int32_t n_prompt = (turn + 1) * PAGE_TOKENS + (int32_t[]){0, 1, 2, 3, 17, 63}[i];
            const struct request_params params = {.n_prompt = n_prompt, .max_tokens = 5};
            requests[i] =
                add(toy, toy_new_turn(toy, earlier[i], n_kept[i], (uint64_t)turn * N_AGENTS + i, params));
        }
        toy_drain(toy);
        for (int32_t i = 0; i < N_AGENTS; i++) {
            assert_in_range(n_kept[i] - requests[i]->n_cached_tokens, 0, PAGE_TOKENS + 16);
            n_kept[i] = requests[i]->n_prompt - N_DROPPED;
            memcpy(earlier[i], requests[i]->tokens, (size_t)n_kept[i] * sizeof(int32_t));
            toy_check_and_release(toy, requests[i]);
        }
    }
    toy_free(toy);
}

/* The host tier */

TEST(documents_that_overflow_the_device_are_read_once_with_a_host_tier)
{
    enum { N_DOCUMENTS = 6, N_PAGES = 10 };
    for (enum kind kind = 0; kind < N_KINDS; kind++) {
        for (int32_t n_host_units = 0; n_host_units <= 80; n_host_units += 80) {
            struct toy *toy = new_toy((struct shape){kind, N_PAGES + 2, 2, n_host_units});
            for (int32_t i = 0; i < 3 * N_DOCUMENTS; i++)
                assert_int_equal(pages_reused(toy, i % N_DOCUMENTS, N_PAGES),
                                 n_host_units && i >= N_DOCUMENTS ? N_PAGES : 0);
            const struct engine_stats stats = scheduler_stats(toy->scheduler);
            assert_int_equal(stats.offload.n_hit_tokens,
                             n_host_units ? 2 * N_DOCUMENTS * N_PAGES * PAGE_TOKENS : 0);
            assert_int_equal(stats.n_hit_tokens, 0);
            if (kind == FULL && n_host_units > 0) /* A page that the host has is not stored again. */
                assert_int_equal(stats.offload.stored_bytes, N_DOCUMENTS * N_PAGES);
            toy_free(toy);
        }
    }
}

TEST(a_host_tier_smaller_than_the_device_adds_to_it)
{
    struct toy *toy = new_toy((struct shape){FULL, 40, .n_host_units = 28});
    for (int32_t i = 0; i < 3 * 13; i++)
        assert_int_equal(pages_reused(toy, i % 13, 4), i < 13 ? 0 : 4);
    toy_free(toy);
}

static struct toy *with_document_on_host(enum kind kind)
{
    struct toy *toy = new_toy((struct shape){kind, 16, 2, MAX_HOST_UNITS});
    for (uint64_t topic = 1; topic <= 4; topic++)
        pages_reused(toy, topic, 10);
    return toy;
}

TEST(a_load_holds_up_no_stream_and_serves_every_choice)
{
    struct toy *toy = with_document_on_host(FULL);
    struct request *stream = toy_add(toy, 9, 5, 40);
    struct request *choices[] = {add(toy, new_document(toy, 1, 10, 0)),
                                 add(toy, new_document(toy, 1, 10, 0))};
    while (stream->finish == FINISH_NONE)
        assert_true(toy_plan(toy) && toy_complete(toy));
    assert_int_equal(choices[0]->n_loads, 10);
    toy_drain(toy);
    assert_int_equal(scheduler_stats(toy->scheduler).offload.loaded_bytes, 10);
    for (size_t i = 0; i < ARRAY_LEN(choices); i++) {
        assert_int_equal(choices[i]->n_cached_tokens, 10 * PAGE_TOKENS);
        toy_check_and_release(toy, choices[i]);
    }
    toy_check_and_release(toy, stream);
    toy_free(toy);
}

TEST(a_load_outlasts_a_hang_up_but_not_a_reset)
{
    for (int32_t i = 0; i < 2 * N_KINDS; i++) {
        const bool resets = i % 2;
        struct toy *toy = with_document_on_host((enum kind)(i / 2));
        struct request *request = add(toy, new_document(toy, 1, 10, 0));
        while (!toy->is_transferring || !toy->transfer.is_load)
            assert_true(toy_advance(toy));
        scheduler_release(toy->scheduler, request);
        if (resets)
            scheduler_reset_prefix_cache(toy->scheduler);
        toy_drain(toy);
        assert_int_equal(scheduler_stats(toy->scheduler).offload.used_bytes == 0, resets);
        assert_int_equal(pages_reused(toy, 1, 10), resets ? 0 : 10);
        toy_free(toy);
    }
}

/* Answers */

enum { N_TURN_PAGES = 9 };

/* Runs a turn of 3 pages with an answer of 6, and copies its tokens. */
static void answer(struct toy *toy, int32_t *tokens)
{
    struct request *request = toy_add(toy, 1, 3 * PAGE_TOKENS + 30, 6 * PAGE_TOKENS);
    toy_drain(toy);
    memcpy(tokens, request->tokens, (size_t)request->n_tokens * sizeof(int32_t));
    toy_check_and_release(toy, request);
}

static void idle(struct toy *toy)
{
    for (; scheduler_has_idle_prefills(toy->scheduler); toy_drain(toy))
        scheduler_start_idle_prefill(toy->scheduler);
}

static int32_t pages_reused_by_next_turn(struct toy *toy, const int32_t *tokens, int32_t n_kept_pages)
{
    const struct request_params params = {.n_prompt = 12 * PAGE_TOKENS, .max_tokens = 1};
    return toy_run_alone(toy, toy_new_turn(toy, tokens, n_kept_pages * PAGE_TOKENS + 27, 2, params));
}

TEST(after_an_idle_time_the_next_turn_starts_from_the_answer_or_else_from_the_prompt)
{
    for (int32_t i = 0; i < 3 * N_KINDS; i++) {
        const bool has_idled = i % 3 > 0, keeps_answer = i % 3 < 2;
        struct toy *toy = new_toy((struct shape){(enum kind)(i / 3), 32, .n_snapshots = 4});
        int32_t tokens[MAX_LEN];
        answer(toy, tokens);
        const struct engine_stats before = scheduler_stats(toy->scheduler);
        if (has_idled)
            idle(toy);
        assert_int_equal(scheduler_stats(toy->scheduler).n_prompt_tokens, before.n_prompt_tokens);
        assert_int_equal(scheduler_stats(toy->scheduler).n_queried_tokens, before.n_queried_tokens);
        assert_int_equal(pages_reused_by_next_turn(toy, tokens, keeps_answer ? N_TURN_PAGES : 3),
                         has_idled && keeps_answer ? N_TURN_PAGES : 3);
        toy_free(toy);
    }
}

TEST(an_idle_prefill_gives_way_after_one_short_step_and_goes_on_later)
{
    struct toy *toy = new_toy((struct shape){FULL, .n_pages = 32});
    int32_t tokens[MAX_LEN];
    answer(toy, tokens);
    toy->n_prefill_rows = 0;
    scheduler_start_idle_prefill(toy->scheduler);
    assert_true(toy_plan(toy) && !toy_plan(toy));
    assert_int_equal(scheduler_stats(toy->scheduler).n_running, 0);

    struct request *request = toy_add(toy, 5, 10, 1);
    toy_drain(toy);
    assert_int_equal(toy->n_prefill_rows, PAGE_TOKENS + 10);
    toy_check_and_release(toy, request);
    idle(toy);
    assert_int_equal(toy->n_prefill_rows, 10 + (N_TURN_PAGES - 3) * PAGE_TOKENS + 1);
    assert_int_equal(pages_reused_by_next_turn(toy, tokens, N_TURN_PAGES), N_TURN_PAGES);
    toy_free(toy);
}

TEST(an_answer_is_dropped_with_its_prompt)
{
    for (int resets = 0; resets <= 1; resets++) {
        struct toy *toy = new_toy((struct shape){FULL, .n_pages = 16});
        int32_t tokens[MAX_LEN];
        answer(toy, tokens);
        if (resets)
            scheduler_reset_prefix_cache(toy->scheduler);
        else
            pages_reused(toy, 7, 15);
        const int32_t n_steps = toy->n_completed;
        idle(toy);
        assert_int_equal(toy->n_completed, n_steps);
        toy_free(toy);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_client_that_always_hangs_up_early_gets_there_in_the_end),
        cmocka_unit_test(a_preempted_prefill_keeps_its_pages),
        cmocka_unit_test(a_prefill_inherits_the_priority_of_a_request_that_waits_for_it),
        cmocka_unit_test(each_document_keeps_its_deepest_snapshot_before_any_keeps_a_second),
        cmocka_unit_test(a_second_question_hits_when_finished_conversations_fill_the_snapshots),
        cmocka_unit_test(with_large_steps_a_prompt_is_cut_only_for_spares_that_save_more_than_a_pass),
        cmocka_unit_test(agents_that_drop_their_reasoning_hit_at_every_turn_with_a_snapshot_each),
        cmocka_unit_test(documents_that_overflow_the_device_are_read_once_with_a_host_tier),
        cmocka_unit_test(a_host_tier_smaller_than_the_device_adds_to_it),
        cmocka_unit_test(a_load_holds_up_no_stream_and_serves_every_choice),
        cmocka_unit_test(a_load_outlasts_a_hang_up_but_not_a_reset),
        cmocka_unit_test(after_an_idle_time_the_next_turn_starts_from_the_answer_or_else_from_the_prompt),
        cmocka_unit_test(an_idle_prefill_gives_way_after_one_short_step_and_goes_on_later),
        cmocka_unit_test(an_answer_is_dropped_with_its_prompt),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
