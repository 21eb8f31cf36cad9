/* The scheduler alone: each policy, and then random events. */
#include <stdlib.h>

#include "kernels/draw.h"
#include "tests/unit/engine/toy.h"
#include "tests/unit/test.h"

static const struct model_info info = {.vocab_size = VOCAB_SIZE};

/* Prompts on one topic share their tokens. */
static struct request *new_request(struct toy *toy, uint64_t topic, struct request_params params)
{
    int32_t prompt[MAX_LEN];
    for (int32_t i = 0; i < params.n_prompt; i++)
        prompt[i] = (int32_t)(draw_bits(topic, (uint32_t)i) % VOCAB_SIZE);
    params.prompt = prompt;
    if (params.sampling.repetition_penalty == 0)
        params.sampling.repetition_penalty = 1;
    struct request *request;
    struct error err;
    assert_int_equal(request_new(&request, &params, NULL, &toy->limits, &info, &err), 0);
    return request;
}

static struct request *add_with(struct toy *toy, uint64_t topic, struct request_params params)
{
    struct request *request = new_request(toy, topic, params);
    assert_true(scheduler_add(toy->scheduler, &request, 1, 1));
    return request;
}

static struct request *add(struct toy *toy, uint64_t topic, int32_t n_prompt, int32_t max_tokens)
{
    return add_with(toy, topic, (struct request_params){.n_prompt = n_prompt, .max_tokens = max_tokens});
}

/* Holds a finished request against what the toy gives with no scheduler, and releases it. */
static void check_and_release(struct toy *toy, struct request *request)
{
    int32_t last = request->n_tokens - 1;
    uint64_t entry = 0;
    for (int32_t i = 1; i <= last && request->finish != FINISH_ERROR; i++) {
        entry = draw_bits(entry, (uint32_t)request->tokens[i - 1]);
        if (i >= request->first_scored)
            assert_true(request->logprobs[i - request->first_scored] == toy_result_of(entry).logprob);
        if (i < request->n_prompt)
            continue;
        assert_int_equal(request->tokens[i], toy_result_of(entry).token);
        assert_int_equal(request_stops_at(request, request->tokens[i]),
                         i == last && request->finish == FINISH_STOP);
    }
    assert_int_equal(request->finish == FINISH_ERROR, request->sampling.seed == FAULTY_SEED);
    if (request->finish != FINISH_STOP && request->finish != FINISH_ERROR)
        assert_int_equal(request->n_tokens, request->max_len);
    scheduler_release(toy->scheduler, request);
}

static int32_t n_cached_alone(struct toy *toy, uint64_t topic, struct request_params params)
{
    struct request *request = add_with(toy, topic, params);
    toy_drain(toy);
    int32_t n_cached = request->n_cached_tokens;
    check_and_release(toy, request);
    return n_cached;
}

#define N_CACHED(toy, topic, ...) n_cached_alone(toy, topic, (struct request_params){__VA_ARGS__})

TEST(a_group_is_queued_whole_or_not_at_all)
{
    struct toy *toy = toy_new(2, 4, 64);
    struct request *requests[7];
    for (size_t i = 0; i < ARRAY_LEN(requests); i++)
        requests[i] = new_request(toy, i, (struct request_params){.n_prompt = 5, .max_tokens = 2});
    assert_true(scheduler_add(toy->scheduler, requests, 4, 1));
    assert_false(scheduler_add(toy->scheduler, requests + 4, 3, 1));
    assert_int_equal(scheduler_stats(toy->scheduler).n_waiting, 4);
    toy_finish(toy, requests[0]);
    assert_true(scheduler_add(toy->scheduler, requests + 4, 3, 1));
    toy_drain(toy);
    for (size_t i = 0; i < ARRAY_LEN(requests); i++)
        check_and_release(toy, requests[i]);
    toy_free(toy);
}

TEST(a_long_prefill_holds_up_neither_a_short_one_nor_a_stream)
{
    for (int32_t budget = PAGE_TOKENS; budget <= 3 * PAGE_TOKENS; budget += PAGE_TOKENS) {
        struct toy *toy = toy_new(4, MAX_PAGES, budget);
        struct request *stream = add(toy, 1, 5, 200), *book = add(toy, 2, 3000, 1);
        while (toy->n_completed < 3)
            toy_advance(toy);
        struct request *note = add(toy, 2, 100, 1); /* Its one shared page is not worth waiting for. */
        toy_finish(toy, note);
        assert_in_range(toy->n_completed, 4, 3 + DEPTH + 4);
        toy_finish(toy, book);
        assert_in_range(stream->n_tokens - stream->n_prompt, toy->n_completed - 1, toy->n_completed);
        toy_drain(toy);
        check_and_release(toy, stream);
        check_and_release(toy, book);
        check_and_release(toy, note);
        toy_free(toy);
    }
}

TEST(endless_short_prompts_do_not_starve_a_long_one)
{
    struct toy *toy = toy_new(4, MAX_PAGES, PAGE_TOKENS);
    struct request *book = add(toy, 0, 20 * PAGE_TOKENS, 1), *note = add(toy, 1, PAGE_TOKENS, 1);
    while (book->finish == FINISH_NONE) {
        assert_true(toy_plan(toy) && toy_complete(toy));
        if (note->finish != FINISH_NONE) {
            check_and_release(toy, note);
            note = add(toy, (uint64_t)toy->n_completed + 1, PAGE_TOKENS, 1);
        }
    }
    assert_in_range(toy->n_completed, 30, 40);
    toy_drain(toy);
    check_and_release(toy, book);
    check_and_release(toy, note);
    toy_free(toy);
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

/* Runs a prompt of n_pages and one more token, and returns how many pages it found. */
static int32_t pages_reused(struct toy *toy, uint64_t topic, int32_t n_pages)
{
    struct request *request = add(toy, topic, n_pages * PAGE_TOKENS + 1, 1);
    toy_drain(toy);
    int32_t n_cached_tokens = request->n_cached_tokens;
    check_and_release(toy, request);
    return n_cached_tokens / PAGE_TOKENS;
}

TEST(with_recurrent_state_a_hit_goes_back_to_the_deepest_snapshot)
{
    struct toy *toy = toy_with_state(2, MAX_PAGES, MAX_BUDGET, MAX_SNAPSHOTS);
    assert_int_equal(pages_reused(toy, 1, 20), 0); /* Leaves snapshots at 4, 16 and 20. */
    assert_int_equal(pages_reused(toy, 1, 20), 20);
    assert_int_equal(pages_reused(toy, 1, 19), 16);
    assert_int_equal(pages_reused(toy, 1, 15), 4);
    assert_int_equal(pages_reused(toy, 1, 3), 0);
    assert_int_equal(pages_reused(toy, 1, 30), 20);
    toy_free(toy);
}

TEST(a_single_snapshot_goes_to_the_end_of_the_latest_prompt)
{
    struct toy *toy = toy_with_state(2, MAX_PAGES, MAX_BUDGET, 1);
    assert_int_equal(pages_reused(toy, 1, 20), 0);
    assert_int_equal(pages_reused(toy, 1, 20), 20);
    assert_int_equal(pages_reused(toy, 2, 5), 0);
    assert_int_equal(pages_reused(toy, 1, 20), 0); /* Its pages are all still there. */
    toy_free(toy);
}

TEST(a_snapshot_is_taken_where_prompts_part)
{
    struct toy *toy = toy_with_state(2, MAX_PAGES, MAX_BUDGET, MAX_SNAPSHOTS);
    for (int32_t i = 0; i < 3; i++) {
        struct request *request =
            new_request(toy, 1, (struct request_params){.n_prompt = 600, .max_tokens = 1});
        request->tokens[3 * PAGE_TOKENS] = i;
        struct error err;
        assert_int_equal(page_keys_compute(request->keys, request->tokens, request->n_keys, NULL, &err), 0);
        assert_true(scheduler_add(toy->scheduler, &request, 1, 1));
        toy_drain(toy);
        assert_int_equal(request->n_cached_tokens, i < 2 ? 0 : 3 * PAGE_TOKENS);
        check_and_release(toy, request);
    }
    toy_free(toy);
}

TEST(prompts_that_arrive_together_compute_their_prefix_once)
{
    struct toy *toy = toy_new(4, MAX_PAGES, 128);
    struct request *requests[] = {add(toy, 1, 641, 3), add(toy, 1, 642, 3), add(toy, 1, 643, 3)};
    toy_drain(toy);
    assert_int_equal(toy->n_prefill_rows, 641 + 2 + 3);
    for (size_t i = 0; i < ARRAY_LEN(requests); i++)
        check_and_release(toy, requests[i]);
    toy_free(toy);
}

TEST(requests_that_each_need_the_whole_pool_all_finish)
{
    struct toy *toy = toy_new(4, 6, 128);
    struct request *requests[] = {add(toy, 1, 10, MAX_LEN), add(toy, 2, 70, MAX_LEN), add(toy, 3, 1, MAX_LEN),
                                  add(toy, 4, 6 * PAGE_TOKENS, MAX_LEN)};
    toy_drain(toy);
    assert_true(scheduler_stats(toy->scheduler).n_preemptions > 0);
    for (size_t i = 0; i < ARRAY_LEN(requests); i++) {
        assert_int_equal(requests[i]->n_tokens, 6 * PAGE_TOKENS);
        check_and_release(toy, requests[i]);
    }
    toy_free(toy);
}

TEST(a_crowd_with_repetition_penalties_starts_over_several_steps)
{
    struct toy *toy = toy_new(MAX_SEQS, MAX_PAGES, MAX_BUDGET);
    struct request *requests[MAX_SEQS];
    for (size_t i = 0; i < MAX_SEQS; i++)
        requests[i] =
            add_with(toy, i, (struct request_params){.n_prompt = 3, .sampling.repetition_penalty = 2});
    toy_drain(toy);
    assert_int_equal(toy->n_completed, CEIL_DIV(MAX_SEQS, MAX_MARKED_PROMPTS));
    for (size_t i = 0; i < MAX_SEQS; i++)
        check_and_release(toy, requests[i]);
    toy_free(toy);
}

TEST(the_lower_priority_starts_sooner_and_is_preempted_later)
{
    struct toy *toy = toy_new(1, 4, 64);
    const int64_t priorities[] = {0, INT64_MAX, -5, 0, INT64_MIN};
    const size_t order[] = {4, 2, 0, 3, 1};
    struct request *requests[ARRAY_LEN(priorities)];
    for (size_t i = 0; i < ARRAY_LEN(requests); i++)
        requests[i] = add_with(toy, i, (struct request_params){.n_prompt = 5, .priority = priorities[i]});
    for (size_t i = 0; i < ARRAY_LEN(order); i++) {
        assert_true(toy_plan(toy) && toy_complete(toy));
        check_and_release(toy, requests[order[i]]);
    }
    toy_free(toy);

    toy = toy_new(2, 4, 64);
    struct request *older = add(toy, 1, 5, 200);
    assert_true(toy_plan(toy));
    struct request *urgent =
        add_with(toy, 2, (struct request_params){.n_prompt = 5, .max_tokens = 200, .priority = -1});
    toy_finish(toy, urgent);
    assert_int_equal(older->state, REQUEST_WAITING);
    toy_drain(toy);
    check_and_release(toy, older);
    check_and_release(toy, urgent);
    toy_free(toy);
}

TEST(a_mask_that_is_in_time_costs_no_step_and_a_late_one_only_its_own)
{
    struct toy *toy = toy_new(2, 16, 64);
    struct request *plain = add(toy, 1, 5, 100);
    struct request *masked = add_with(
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
    check_and_release(toy, plain);
    check_and_release(toy, masked);
    toy_free(toy);
}

/* The simulation */

struct client {
    struct request *request;
    int32_t n_scores, n_outputs; /* As updates have brought them. */
};

static int32_t roll(uint64_t *random, int32_t n_sides)
{
    *random = draw_bits(*random, 1);
    return (int32_t)(*random % (uint64_t)n_sides);
}

static void arrive(struct toy *toy, struct client *client, uint64_t *random)
{
    struct request_params params = {.user = client, .stop_tokens = (int32_t[]){7, 3}};
    params.n_prompt = 1 + roll(random, roll(random, 4) ? 200 : toy->limits.max_model_len);
    params.max_tokens = roll(random, roll(random, 3) ? 8 : 150);
    params.n_stop_tokens = roll(random, 3);
    params.score_prompt = roll(random, 8) == 0;
    params.sampling.seed = roll(random, 30) ? 0 : FAULTY_SEED;
    params.mask.fill = roll(random, 3) ? NULL : toy_allow_all;
    params.priority = roll(random, 3) ? 0 : roll(random, 3) - 1;
    params.reports_progress = roll(random, 4) == 0;
    struct request *request = new_request(toy, (uint64_t)roll(random, 5), params);
    if (scheduler_add(toy->scheduler, &request, 1, 1))
        *client = (struct client){.request = request};
    else
        request_free(request);
}

static void read_updates(struct toy *toy)
{
    for (struct request_update update; scheduler_poll(toy->scheduler, &update);) {
        struct client *client = update.user;
        struct request *request = update.request;
        assert_ptr_equal(request, client->request);
        assert_ptr_equal(update.output.tokens, request->tokens + request->n_prompt + client->n_outputs);
        client->n_scores += update.prompt.n_tokens;
        client->n_outputs += update.output.n_tokens;
        assert_true(update.n_prefilled_tokens == request->n_prompt || request->reports_progress ||
                    update.error);
        if (update.finish != FINISH_ERROR && update.n_prefilled_tokens == request->n_prompt)
            assert_int_equal(client->n_scores, request->n_prompt - request->first_scored);
        if (update.finish == FINISH_NONE)
            continue;
        assert_int_equal(client->n_outputs, request->n_tokens - request->n_prompt);
        check_and_release(toy, request);
        client->request = NULL;
    }
}

static void simulate(struct toy *toy, uint64_t random, int32_t n_events)
{
    struct client clients[16] = {0};
    for (int32_t i = 0; i < n_events; i++) {
        struct client *client = &clients[roll(&random, ARRAY_LEN(clients))];
        int32_t event = roll(&random, 100);
        if (event < 10 && !client->request) {
            arrive(toy, client, &random);
        } else if (event == 10 && client->request) {
            scheduler_release(toy->scheduler, client->request);
            client->request = NULL;
        } else if (event == 11 && roll(&random, 10) == 0) {
            scheduler_reset_prefix_cache(toy->scheduler);
        } else if (event < 25) {
            read_updates(toy);
        } else if (event < 35) {
            toy_complete(toy);
        } else if (event < 42) {
            toy_work_on_masks(toy);
        } else if (!toy_plan(toy) && !toy_complete(toy) && !toy_work_on_masks(toy)) {
            struct engine_stats stats = scheduler_stats(toy->scheduler);
            assert_int_equal(stats.n_waiting + stats.n_running, 0); /* Or it is deadlocked. */
        }
        assert_true(scheduler_is_sound(toy->scheduler));
    }
    toy_drain(toy);
    read_updates(toy);
    for (size_t i = 0; i < ARRAY_LEN(clients); i++)
        assert_null(clients[i].request);
}

TEST(a_million_random_events_keep_the_books_and_the_answers_right)
{
    uint64_t n_preemptions = 0, n_hit_tokens = 0;
    for (int32_t seed = 0; seed < 20; seed++) {
        struct toy *toy = toy_with_state(1 + seed % 7, 4 + seed % 9, (1 + seed % 4) * PAGE_TOKENS,
                                         seed % 2 * (1 + seed % 11));
        simulate(toy, (uint64_t)seed, 50000);
        n_preemptions += scheduler_stats(toy->scheduler).n_preemptions;
        n_hit_tokens += scheduler_stats(toy->scheduler).n_hit_tokens;
        toy_free(toy);
    }
    assert_true(n_preemptions > 50);
    assert_true(n_hit_tokens > 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_group_is_queued_whole_or_not_at_all),
        cmocka_unit_test(a_long_prefill_holds_up_neither_a_short_one_nor_a_stream),
        cmocka_unit_test(endless_short_prompts_do_not_starve_a_long_one),
        cmocka_unit_test(only_whole_prompt_pages_are_reused_and_never_the_last_row),
        cmocka_unit_test(the_least_recent_prompt_is_evicted_from_its_end),
        cmocka_unit_test(a_faulty_request_leaves_nothing_in_the_cache),
        cmocka_unit_test(with_recurrent_state_a_hit_goes_back_to_the_deepest_snapshot),
        cmocka_unit_test(a_single_snapshot_goes_to_the_end_of_the_latest_prompt),
        cmocka_unit_test(a_snapshot_is_taken_where_prompts_part),
        cmocka_unit_test(prompts_that_arrive_together_compute_their_prefix_once),
        cmocka_unit_test(requests_that_each_need_the_whole_pool_all_finish),
        cmocka_unit_test(a_crowd_with_repetition_penalties_starts_over_several_steps),
        cmocka_unit_test(the_lower_priority_starts_sooner_and_is_preempted_later),
        cmocka_unit_test(a_mask_that_is_in_time_costs_no_step_and_a_late_one_only_its_own),
        cmocka_unit_test(a_million_random_events_keep_the_books_and_the_answers_right),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
