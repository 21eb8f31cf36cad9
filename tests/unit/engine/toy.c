#include "tests/unit/engine/toy.h"

#include "kernels/draw.h"
#include "tests/unit/test.h"

struct toy *toy_with_state(int32_t n_seqs, int32_t n_pages, int32_t budget, int32_t n_snapshots)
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
    toy->draws = (struct draws){.requests = toy->drawn, .samples = toy->results};
    return toy;
}

struct toy *toy_new(int32_t n_seqs, int32_t n_pages, int32_t budget)
{
    return toy_with_state(n_seqs, n_pages, budget, 0);
}

void toy_free(struct toy *toy)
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

struct sample_result toy_result_of(uint64_t entry)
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
            results[n_results++] = toy_result_of(entry);
    }
    toy->states[slot] = entry;
    if (chunk->saved != NO_SNAPSHOT)
        toy->snapshots[chunk->saved] = entry;
    if (chunk_samples(chunk)) {
        struct sample_result *sample = &results[n_results++];
        *sample = toy_result_of(entry);
        sample->faulty = request->sampling.seed == FAULTY_SEED;
        bool is_replay = chunk_end(chunk) < request->n_tokens;
        toy->last_tokens[slot] = is_replay ? request->tokens[chunk_end(chunk)] : sample->token;
        chunk->sample = sample;
        if (chunk->holds) {
            toy->held[slot] = *sample;
            toy->last_tokens[slot] = sample->token = -1;
        }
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

bool toy_plan(struct toy *toy)
{
    if (toy->draws.n_draws == 0 && scheduler_plan_draws(toy->scheduler, &toy->draws)) {
        toy->n_steps_before_draws = toy->n_planned;
        return true;
    }
    struct step *step = &toy->steps[toy->n_planned % DEPTH];
    if (toy->n_planned - toy->n_completed == DEPTH || !scheduler_plan(toy->scheduler, step, 1))
        return false;
    check_plan(toy, step);
    toy->n_planned++;
    return true;
}

static void complete_draws(struct toy *toy)
{
    for (int32_t i = 0; i < toy->draws.n_draws; i++) {
        int32_t slot = toy->drawn[i]->slot;
        toy->results[i] = toy->held[slot];
        toy->last_tokens[slot] = toy->held[slot].token;
    }
    scheduler_complete_draws(toy->scheduler, &toy->draws, 1);
    toy->draws.n_draws = 0;
}

int toy_allow_all(void *context, int32_t last_token, uint32_t *mask, struct error *err)
{
    (void)context, (void)last_token, (void)err;
    mask[0] = mask[1] = ~0u;
    return 0;
}

bool toy_work_on_masks(struct toy *toy)
{
    if (!toy->filling)
        return (toy->filling = scheduler_take_mask(toy->scheduler));
    scheduler_complete_mask(toy->scheduler, toy->filling, request_fill_mask(toy->filling, VOCAB_SIZE), 1);
    toy->filling = NULL;
    return true;
}

bool toy_complete(struct toy *toy)
{
    if (toy->draws.n_draws > 0 && toy->n_completed == toy->n_steps_before_draws) {
        complete_draws(toy);
        return true;
    }
    if (toy->n_completed == toy->n_planned)
        return false;
    struct step *step = &toy->steps[toy->n_completed++ % DEPTH];
    for (int32_t i = 0, n_results = 0; i < step->n_chunks; i++)
        n_results += run_chunk(toy, &step->chunks[i], toy->results + n_results);
    scheduler_complete(toy->scheduler, step, 1);
    return true;
}

bool toy_advance(struct toy *toy)
{
    bool has_moved = toy_plan(toy) || toy_complete(toy) || toy_work_on_masks(toy);
    assert_true(scheduler_is_sound(toy->scheduler));
    return has_moved;
}

void toy_drain(struct toy *toy)
{
    while (toy_advance(toy))
        continue;
}

void toy_finish(struct toy *toy, const struct request *request)
{
    while (request->finish == FINISH_NONE)
        assert_true(toy_advance(toy));
}
