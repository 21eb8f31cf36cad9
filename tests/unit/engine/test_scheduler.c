/* Each of the scheduler's policies, on a simulated device. */
#include "tests/unit/engine/toy.h"
#include "tests/unit/test.h"

static int32_t n_cached_alone(struct toy *toy, uint64_t topic, struct request_params params)
{
    struct request *request = toy_add_with(toy, topic, params);
    toy_drain(toy);
    int32_t n_cached = request->n_cached_tokens;
    toy_check_and_release(toy, request);
    return n_cached;
}

#define N_CACHED(toy, topic, ...) n_cached_alone(toy, topic, (struct request_params){__VA_ARGS__})

TEST(a_group_is_queued_whole_or_not_at_all)
{
    struct toy *toy = toy_new(2, 4, 64);
    struct request *requests[7];
    for (size_t i = 0; i < ARRAY_LEN(requests); i++)
        requests[i] = toy_new_request(toy, i, (struct request_params){.n_prompt = 5, .max_tokens = 2});
    assert_true(scheduler_add(toy->scheduler, requests, 4, 1));
    assert_false(scheduler_add(toy->scheduler, requests + 4, 3, 1));
    assert_int_equal(scheduler_stats(toy->scheduler).n_waiting, 4);
    toy_finish(toy, requests[0]);
    assert_true(scheduler_add(toy->scheduler, requests + 4, 3, 1));
    toy_drain(toy);
    for (size_t i = 0; i < ARRAY_LEN(requests); i++)
        toy_check_and_release(toy, requests[i]);
    toy_free(toy);
}

TEST(a_long_prefill_holds_up_neither_a_short_one_nor_a_stream)
{
    for (int32_t budget = PAGE_TOKENS; budget <= 3 * PAGE_TOKENS; budget += PAGE_TOKENS) {
        struct toy *toy = toy_new(4, MAX_PAGES, budget);
        struct request *stream = toy_add(toy, 1, 5, 200), *document = toy_add(toy, 2, 3000, 1);
        while (toy->n_completed < 3)
            toy_advance(toy);
        struct request *question =
            toy_add(toy, 2, 100, 1); /* Its one shared page is not worth waiting for. */
        toy_finish(toy, question);
        assert_in_range(toy->n_completed, 4, 3 + DEPTH + 4);
        toy_finish(toy, document);
        assert_in_range(stream->n_tokens - stream->n_prompt, toy->n_completed - 1, toy->n_completed);
        toy_drain(toy);
        toy_check_and_release(toy, stream);
        toy_check_and_release(toy, document);
        toy_check_and_release(toy, question);
        toy_free(toy);
    }
}

/* The steps that a prompt of 20 pages takes at one page a step, while there is always a short one beside it. */
static int32_t n_steps_beside_questions(int32_t n_prompt)
{
    struct toy *toy = toy_new(4, MAX_PAGES, PAGE_TOKENS);
    struct request *document = toy_add(toy, 0, 20 * PAGE_TOKENS, 1), *question = toy_add(toy, 1, n_prompt, 1);
    while (document->finish == FINISH_NONE) {
        assert_true(toy->n_completed < 1000 && toy_plan(toy) && toy_complete(toy));
        if (question->finish != FINISH_NONE) {
            toy_check_and_release(toy, question);
            question = toy_add(toy, (uint64_t)toy->n_completed + 1, n_prompt, 1);
        }
    }
    const int32_t n_steps = toy->n_completed;
    toy_drain(toy);
    toy_check_and_release(toy, document);
    toy_check_and_release(toy, question);
    toy_free(toy);
    return n_steps;
}

TEST(endless_short_prompts_do_not_starve_a_long_one)
{
    assert_in_range(n_steps_beside_questions(PAGE_TOKENS), 30, 40);
    for (int32_t n_prompt = 1; n_prompt <= PAGE_TOKENS / 4; n_prompt++) /* These overtake it. */
        assert_in_range(n_steps_beside_questions(n_prompt), 40, 5 * 40);
}

/* The prompt rows of the next step, which is run to its end. */
static int32_t run_pass(struct toy *toy)
{
    const int32_t n_before = toy->n_prefill_rows;
    assert_true(toy_plan(toy) && toy_complete(toy));
    return toy->n_prefill_rows - n_before;
}

TEST(a_short_prompt_gets_a_pass_to_itself_unless_it_is_less_urgent)
{
    const struct {
        int32_t n_prompt, priority, n_rows;
    } cases[] = {
        {MAX_BUDGET / 4, 0, MAX_BUDGET / 4}, {3 * PAGE_TOKENS, 0, MAX_BUDGET}, {PAGE_TOKENS, 1, MAX_BUDGET}};
    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        struct toy *toy = toy_new(4, MAX_PAGES, MAX_BUDGET);
        struct request *document = toy_add(toy, 0, 3000, 1);
        struct request *question =
            toy_add_with(toy, 1,
                         (struct request_params){
                             .n_prompt = cases[i].n_prompt, .max_tokens = 1, .priority = cases[i].priority});
        assert_int_equal(run_pass(toy), cases[i].n_rows);
        assert_int_equal(question->finish, FINISH_LENGTH);
        toy_drain(toy);
        toy_check_and_release(toy, document);
        toy_check_and_release(toy, question);
        toy_free(toy);
    }
}

TEST(short_prompts_overtake_by_half_the_budget_and_four_passes_at_most)
{
    for (int32_t n_prompt = 2; n_prompt <= MAX_BUDGET / 4; n_prompt *= 64) {
        struct toy *toy = toy_new(4, MAX_PAGES, MAX_BUDGET);
        struct request *document = toy_add(toy, 0, 3000, 1);
        const int32_t period = 1 + (n_prompt == 2 ? 4 : 2);
        for (int32_t pass = 1; pass <= 3 * period; pass++) {
            struct request *question = toy_add(toy, (uint64_t)pass, n_prompt, 1);
            assert_int_equal(run_pass(toy) > MAX_BUDGET / 2, pass % period == 0);
            toy_check_and_release(toy, question);
        }
        toy_drain(toy);
        toy_check_and_release(toy, document);
        toy_free(toy);
    }
}

TEST(only_whole_prompt_pages_are_reused_and_never_the_last_row)
{
    struct toy *toy = toy_new(2, 16, 128);
    assert_int_equal(N_CACHED(toy, 1, .n_prompt = 127, .max_tokens = 100), 0);
    assert_int_equal(N_CACHED(toy, 1, .n_prompt = 128, .max_tokens = 1), 64);
    assert_int_equal(N_CACHED(toy, 1, .n_prompt = 128, .max_tokens = 1), 64);
    assert_int_equal(N_CACHED(toy, 1, .n_prompt = 129, .max_tokens = 1), 128);
    assert_int_equal(N_CACHED(toy, 1, .n_prompt = 129, .score_prompt = true), 0);
    assert_int_equal(N_CACHED(toy, 1, .n_prompt = 129, .cache_salt = "mine"), 0);
    assert_int_equal(scheduler_stats(toy->scheduler).n_hit_tokens, 256);
    toy_free(toy);
}

TEST(the_least_recent_prompt_is_evicted_from_its_end)
{
    struct toy *toy = toy_new(2, 7, 128);
    N_CACHED(toy, 1, .n_prompt = 3 * PAGE_TOKENS);
    N_CACHED(toy, 2, .n_prompt = 3 * PAGE_TOKENS);
    N_CACHED(toy, 3, .n_prompt = PAGE_TOKENS + 1);
    assert_int_equal(N_CACHED(toy, 2, .n_prompt = 3 * PAGE_TOKENS + 1), 3 * PAGE_TOKENS);
    assert_int_equal(N_CACHED(toy, 1, .n_prompt = 3 * PAGE_TOKENS + 1), 2 * PAGE_TOKENS);
    toy_free(toy);
}

TEST(a_faulty_request_leaves_nothing_in_the_cache)
{
    struct toy *toy = toy_new(2, 16, 64);
    N_CACHED(toy, 1, .n_prompt = 300, .max_tokens = 5, .sampling.seed = FAULTY_SEED);
    assert_int_equal(N_CACHED(toy, 1, .n_prompt = 300), 0);
    assert_int_equal(N_CACHED(toy, 1, .n_prompt = 300, .sampling.seed = FAULTY_SEED), 256);
    assert_int_equal(N_CACHED(toy, 1, .n_prompt = 300), 0);
    toy_free(toy);
}

TEST(with_recurrent_state_a_hit_goes_back_to_the_deepest_snapshot)
{
    struct toy *toy = toy_with_state(2, MAX_PAGES, MAX_BUDGET, MAX_SNAPSHOTS);
    assert_int_equal(toy_pages_reused(toy, 1, 20), 0); /* Leaves snapshots at 4, 16, 19 and 20. */
    assert_int_equal(toy_pages_reused(toy, 1, 20), 20);
    assert_int_equal(toy_pages_reused(toy, 1, 18), 16);
    assert_int_equal(toy_pages_reused(toy, 1, 15), 4);
    assert_int_equal(toy_pages_reused(toy, 1, 3), 0);
    assert_int_equal(toy_pages_reused(toy, 1, 30), 20);
    toy_free(toy);
}

TEST(a_single_snapshot_goes_to_the_end_of_the_latest_prompt)
{
    struct toy *toy = toy_with_state(2, MAX_PAGES, MAX_BUDGET, 1);
    assert_int_equal(toy_pages_reused(toy, 1, 20), 0);
    assert_int_equal(toy_pages_reused(toy, 1, 20), 19); /* Page 20 ends too near the prompt's end. */
    assert_int_equal(toy_pages_reused(toy, 2, 5), 0);
    assert_int_equal(toy_pages_reused(toy, 1, 20), 0); /* Its pages are all still there. */
    toy_free(toy);
}

TEST(a_snapshot_is_taken_where_prompts_part)
{
    struct toy *toy = toy_with_state(2, MAX_PAGES, MAX_BUDGET, MAX_SNAPSHOTS);
    for (int32_t i = 0; i < 3; i++)
        assert_int_equal(toy_pages_reused_by_variant(toy, 1, 9, 3, i), i < 2 ? 0 : 3);
    toy_free(toy);
}

TEST(prompts_that_arrive_together_compute_their_prefix_once)
{
    struct toy *toy = toy_new(4, MAX_PAGES, 128);
    struct request *requests[] = {toy_add(toy, 1, 641, 3), toy_add(toy, 1, 642, 3), toy_add(toy, 1, 643, 3)};
    toy_drain(toy);
    assert_int_equal(toy->n_prefill_rows, 641 + 2 + 3);
    for (size_t i = 0; i < ARRAY_LEN(requests); i++)
        toy_check_and_release(toy, requests[i]);
    toy_free(toy);
}

TEST(requests_that_each_need_the_whole_pool_all_finish)
{
    struct toy *toy = toy_new(4, 6, 128);
    struct request *requests[] = {toy_add(toy, 1, 10, MAX_LEN), toy_add(toy, 2, 70, MAX_LEN),
                                  toy_add(toy, 3, 1, MAX_LEN), toy_add(toy, 4, 6 * PAGE_TOKENS, MAX_LEN)};
    toy_drain(toy);
    assert_true(scheduler_stats(toy->scheduler).n_preemptions > 0);
    for (size_t i = 0; i < ARRAY_LEN(requests); i++) {
        assert_int_equal(requests[i]->n_tokens, 6 * PAGE_TOKENS);
        toy_check_and_release(toy, requests[i]);
    }
    toy_free(toy);
}

TEST(a_step_starts_no_more_tokens_than_it_can_upload_even_if_they_are_cached)
{
    enum { N_PAGES = 20, N_REQUESTS = 9 };
    struct toy *toy = toy_new(MAX_SEQS, MAX_PAGES, MAX_BUDGET);
    assert_int_equal(toy_pages_reused(toy, 1, N_PAGES), 0);
    const int32_t n_earlier_steps = toy->n_completed;
    struct request *requests[N_REQUESTS];
    for (size_t i = 0; i < N_REQUESTS; i++) {
        requests[i] = toy_add(toy, 1, N_PAGES * PAGE_TOKENS + 1, 1);
    }
    toy_drain(toy);
    assert_int_equal(toy->n_completed - n_earlier_steps, N_REQUESTS / (MAX_PAGES / N_PAGES));
    for (size_t i = 0; i < N_REQUESTS; i++)
        toy_check_and_release(toy, requests[i]);
    toy_free(toy);
}

TEST(the_lower_priority_starts_sooner_and_is_preempted_later)
{
    struct toy *toy = toy_new(1, 4, 64);
    const int64_t priorities[] = {0, INT64_MAX, -5, 0, INT64_MIN};
    const size_t order[] = {4, 2, 0, 3, 1};
    struct request *requests[ARRAY_LEN(priorities)];
    for (size_t i = 0; i < ARRAY_LEN(requests); i++)
        requests[i] = toy_add_with(toy, i, (struct request_params){.n_prompt = 5, .priority = priorities[i]});
    for (size_t i = 0; i < ARRAY_LEN(order); i++) {
        assert_true(toy_plan(toy) && toy_complete(toy));
        toy_check_and_release(toy, requests[order[i]]);
    }
    toy_free(toy);

    toy = toy_new(2, 4, 64);
    struct request *older = toy_add(toy, 1, 5, 200);
    assert_true(toy_plan(toy));
    struct request *urgent =
        toy_add_with(toy, 2, (struct request_params){.n_prompt = 5, .max_tokens = 200, .priority = -1});
    toy_finish(toy, urgent);
    assert_int_equal(older->state, REQUEST_WAITING);
    toy_drain(toy);
    toy_check_and_release(toy, older);
    toy_check_and_release(toy, urgent);
    toy_free(toy);
}

TEST(a_mask_that_is_in_time_costs_no_step_and_a_late_one_only_its_own)
{
    struct toy *toy = toy_new(2, 16, 64);
    struct request *plain = toy_add(toy, 1, 5, 100);
    struct request *masked = toy_add_with(
        toy, 2, (struct request_params){.n_prompt = 5, .max_tokens = 100, .mask.fill = toy_allow_all});
    assert_true(toy_plan(toy));
    for (int32_t step = 1; step <= 20; step++) {
        bool is_late = step > 10;
        while (!is_late && toy_work_on_masks(toy))
            continue;
        while (toy_plan(toy))
            continue;
        assert_int_equal(toy->steps[step % DEPTH].n_decode, is_late ? 1 : 2);
        assert_true(toy_complete(toy) && (is_late || toy_complete(toy)));
        assert_int_equal(plain->n_tokens, 5 + step);
        assert_int_equal(masked->n_tokens, 5 + MIN(step, 10));
    }
    toy_drain(toy);
    toy_check_and_release(toy, plain);
    toy_check_and_release(toy, masked);
    toy_free(toy);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_group_is_queued_whole_or_not_at_all),
        cmocka_unit_test(a_long_prefill_holds_up_neither_a_short_one_nor_a_stream),
        cmocka_unit_test(endless_short_prompts_do_not_starve_a_long_one),
        cmocka_unit_test(a_short_prompt_gets_a_pass_to_itself_unless_it_is_less_urgent),
        cmocka_unit_test(short_prompts_overtake_by_half_the_budget_and_four_passes_at_most),
        cmocka_unit_test(only_whole_prompt_pages_are_reused_and_never_the_last_row),
        cmocka_unit_test(the_least_recent_prompt_is_evicted_from_its_end),
        cmocka_unit_test(a_faulty_request_leaves_nothing_in_the_cache),
        cmocka_unit_test(with_recurrent_state_a_hit_goes_back_to_the_deepest_snapshot),
        cmocka_unit_test(a_single_snapshot_goes_to_the_end_of_the_latest_prompt),
        cmocka_unit_test(a_snapshot_is_taken_where_prompts_part),
        cmocka_unit_test(prompts_that_arrive_together_compute_their_prefix_once),
        cmocka_unit_test(requests_that_each_need_the_whole_pool_all_finish),
        cmocka_unit_test(a_step_starts_no_more_tokens_than_it_can_upload_even_if_they_are_cached),
        cmocka_unit_test(the_lower_priority_starts_sooner_and_is_preempted_later),
        cmocka_unit_test(a_mask_that_is_in_time_costs_no_step_and_a_late_one_only_its_own),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
