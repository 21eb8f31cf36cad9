/* The scheduler alone, with a toy in the device's place. A token's cache entry is a hash of the entry before
 * it, read through the page table, so a wrong, stale or shared page changes all that follows. */
#include <stdlib.h>

#include "kernels/draw.h"
#include "server/engine/scheduler.h"
#include "tests/unit/test.h"

enum { MAX_SEQS = 24, MAX_PAGES = 64, MAX_BUDGET = 8 * PAGE_TOKENS, VOCAB_SIZE = 50, DEPTH = 2 };
enum { MAX_LEN = MAX_PAGES * PAGE_TOKENS, MAX_SNAPSHOTS = 12, FAULTY_SEED = 666 };

struct toy {
    struct engine_limits limits;
    struct scheduler *scheduler;
    struct step steps[DEPTH];
    struct chunk chunks[DEPTH][MAX_SEQS];
    int32_t n_planned, n_completed;
    int32_t n_prefill_rows;

    uint64_t entries[MAX_PAGES][PAGE_TOKENS];
    int32_t page_table[MAX_SEQS][MAX_PAGES];
    int32_t last_tokens[MAX_SEQS];
    uint64_t states[MAX_SEQS], snapshots[MAX_SNAPSHOTS]; /* A recurrent state is the last entry. */
    struct sample_result results[MAX_SEQS + MAX_BUDGET];
};

static struct toy *toy_with_state(int32_t n_seqs, int32_t n_pages, int32_t budget, int32_t n_snapshots)
{
    struct toy *toy = test_calloc(1, sizeof(*toy));
    toy->limits = (struct engine_limits){.max_model_len = n_pages * PAGE_TOKENS,
                                         .max_num_seqs = n_seqs,
                                         .max_num_batched_tokens = budget,
                                         .max_queue = 4,
                                         .kv_cache_tokens = n_pages * PAGE_TOKENS,
                                         .n_snapshots = n_snapshots};
    toy->scheduler = scheduler_new(&toy->limits);
    for (int32_t i = 0; i < DEPTH; i++)
        toy->steps[i].chunks = toy->chunks[i];
    return toy;
}

static struct toy *toy_new(int32_t n_seqs, int32_t n_pages, int32_t budget)
{
    return toy_with_state(n_seqs, n_pages, budget, 0);
}

static void toy_free(struct toy *toy)
{
    struct engine_stats stats = scheduler_stats(toy->scheduler);
    assert_int_equal(stats.n_waiting + stats.n_running + stats.n_used_pages, 0);
    scheduler_free(toy->scheduler);
    test_free(toy);
}

static uint64_t *entry_at(struct toy *toy, int32_t slot, int32_t position)
{
    return &toy->entries[toy->page_table[slot][position / PAGE_TOKENS]][position % PAGE_TOKENS];
}

static struct sample_result result_of(uint64_t entry)
{
    return (struct sample_result){.token = (int32_t)(entry % VOCAB_SIZE), .logprob = -(float)(entry >> 44)};
}

/* Returns the results that it used. */
static int32_t run_chunk(struct toy *toy, struct chunk *chunk, struct sample_result *results)
{
    const struct request *request = chunk->request;
    int32_t slot = request->slot, n_results = 0;
    for (int32_t i = chunk->first_new_page; i < request->n_pages; i++)
        toy->page_table[slot][i] = request->pages[i];
    uint64_t entry = 0;
    for (int32_t position = PAGE_TOKENS - 1; position < chunk->position - 1; position += PAGE_TOKENS)
        assert_true(*entry_at(toy, slot, position + 1) ==
                    draw_bits(*entry_at(toy, slot, position), (uint32_t)request->tokens[position + 1]));
    if (chunk->position > 0)
        entry = *entry_at(toy, slot, chunk->position - 1);
    if (chunk->restored != NO_SNAPSHOT)
        toy->states[slot] = toy->snapshots[chunk->restored];
    if (toy->limits.n_snapshots > 0 && chunk->position > 0)
        assert_true(toy->states[slot] == entry);

    chunk->scores = results;
    for (int32_t position = chunk->position; position < chunk_end(chunk); position++) {
        int32_t token = position < request->n_prompt ? request->tokens[position] : toy->last_tokens[slot];
        entry = *entry_at(toy, slot, position) = draw_bits(entry, (uint32_t)token);
        if (n_results < chunk_n_scored(chunk))
            results[n_results++] = result_of(entry);
    }
    toy->states[slot] = entry;
    if (chunk->saved != NO_SNAPSHOT)
        toy->snapshots[chunk->saved] = entry;
    if (chunk_samples(chunk)) {
        struct sample_result *sample = &results[n_results++];
        *sample = result_of(entry);
        sample->faulty = request->sampling.seed == FAULTY_SEED;
        bool is_replay = chunk_end(chunk) < request->n_tokens;
        toy->last_tokens[slot] = is_replay ? request->tokens[chunk_end(chunk)] : sample->token;
        chunk->sample = sample;
    }
    return n_results;
}

static void check_plan(struct toy *toy, const struct step *step)
{
    int32_t n_rows = 0, n_marked = 0;
    for (int32_t i = 0; i < step->n_chunks; i++) {
        const struct chunk *chunk = &step->chunks[i];
        assert_int_equal(i < step->n_decode, chunk->position >= chunk->request->n_prompt);
        assert_in_range(chunk_end(chunk), chunk->position + 1, chunk->request->n_pages * PAGE_TOKENS);
        if (i < step->n_decode)
            continue;
        assert_int_equal(chunk->position % PAGE_TOKENS, 0);
        n_rows += chunk->n_rows;
        n_marked += chunk->first_new_page == 0 && request_marks_prompt(chunk->request);
    }
    assert_in_range(n_rows, 0, toy->limits.max_num_batched_tokens);
    assert_in_range(n_marked, 0, MAX_MARKED_PROMPTS);
    toy->n_prefill_rows += n_rows;
}

static bool plan(struct toy *toy)
{
    struct step *step = &toy->steps[toy->n_planned % DEPTH];
    if (toy->n_planned - toy->n_completed == DEPTH || !scheduler_plan(toy->scheduler, step, 1))
        return false;
    check_plan(toy, step);
    toy->n_planned++;
    return true;
}

/* The step runs as late as it can, so that a page which was freed too early has been reused by then. */
static bool complete(struct toy *toy)
{
    if (toy->n_completed == toy->n_planned)
        return false;
    struct step *step = &toy->steps[toy->n_completed++ % DEPTH];
    for (int32_t i = 0, n_results = 0; i < step->n_chunks; i++)
        n_results += run_chunk(toy, &step->chunks[i], toy->results + n_results);
    scheduler_complete(toy->scheduler, step, 1);
    return true;
}

/* One turn of the engine's loop. */
static bool advance(struct toy *toy)
{
    bool has_moved = plan(toy) || complete(toy);
    assert_true(scheduler_is_sound(toy->scheduler));
    return has_moved;
}

static void drain(struct toy *toy)
{
    while (advance(toy))
        continue;
}

static void run_until_finished(struct toy *toy, const struct request *request)
{
    while (request->finish == FINISH_NONE)
        assert_true(advance(toy));
}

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
    assert_int_equal(request_new(&request, &params, &toy->limits, VOCAB_SIZE, &err), 0);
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
            assert_true(request->logprobs[i - request->first_scored] == result_of(entry).logprob);
        if (i < request->n_prompt)
            continue;
        assert_int_equal(request->tokens[i], result_of(entry).token);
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
    drain(toy);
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
    run_until_finished(toy, requests[0]);
    assert_true(scheduler_add(toy->scheduler, requests + 4, 3, 1));
    drain(toy);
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
            advance(toy);
        struct request *note = add(toy, 2, 100, 1); /* Its one shared page is not worth waiting for. */
        run_until_finished(toy, note);
        assert_in_range(toy->n_completed, 4, 3 + DEPTH + 4);
        run_until_finished(toy, book);
        assert_in_range(stream->n_tokens - stream->n_prompt, toy->n_completed - 1, toy->n_completed);
        drain(toy);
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
        assert_true(plan(toy) && complete(toy));
        if (note->finish != FINISH_NONE) {
            check_and_release(toy, note);
            note = add(toy, (uint64_t)toy->n_completed + 1, PAGE_TOKENS, 1);
        }
    }
    assert_in_range(toy->n_completed, 30, 40);
    drain(toy);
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
    drain(toy);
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
        drain(toy);
        assert_int_equal(request->n_cached_tokens, i < 2 ? 0 : 3 * PAGE_TOKENS);
        check_and_release(toy, request);
    }
    toy_free(toy);
}

TEST(prompts_that_arrive_together_compute_their_prefix_once)
{
    struct toy *toy = toy_new(4, MAX_PAGES, 128);
    struct request *requests[] = {add(toy, 1, 641, 3), add(toy, 1, 642, 3), add(toy, 1, 643, 3)};
    drain(toy);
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
    drain(toy);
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
    drain(toy);
    assert_int_equal(toy->n_completed, CEIL_DIV(MAX_SEQS, MAX_MARKED_PROMPTS));
    for (size_t i = 0; i < MAX_SEQS; i++)
        check_and_release(toy, requests[i]);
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
    params.max_tokens = roll(random, roll(random, 4) ? 8 : 150);
    params.n_stop_tokens = roll(random, 3);
    params.score_prompt = roll(random, 8) == 0;
    params.sampling.seed = roll(random, 30) ? 0 : FAULTY_SEED;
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
        if (update.finish != FINISH_ERROR)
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
        } else if (event < 25) {
            read_updates(toy);
        } else if (event < 35) {
            complete(toy);
        } else if (!plan(toy) && !complete(toy)) {
            struct engine_stats stats = scheduler_stats(toy->scheduler);
            assert_int_equal(stats.n_waiting + stats.n_running, 0); /* Or it is deadlocked. */
        }
        assert_true(scheduler_is_sound(toy->scheduler));
    }
    drain(toy);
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
        cmocka_unit_test(a_million_random_events_keep_the_books_and_the_answers_right),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
