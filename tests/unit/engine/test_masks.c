/* Masks that are late, wrong or abandoned. test_answers checks the tokens under those that are not. */
#include <errno.h>
#include <string.h>

#include "tests/unit/engine/deferred_device.h"
#include "tests/unit/engine/rig.h"
#include "tests/unit/test.h"

static const struct engine_limits small = {
    .max_num_seqs = 2, .max_num_batched_tokens = 64, .max_queue = 1, .kv_cache_tokens = 512};

static struct rig *rig;
static sem_t gate, entered, freed;

/* With recurrent state, a row that ran twice would change the answer. */
static int set_up(void **state __attribute__((unused)))
{
    rig = rig_open(deferred_device_open(), RIG_HYBRID);
    return sem_init(&gate, 0, 0) | sem_init(&entered, 0, 0) | sem_init(&freed, 0, 0);
}

static int tear_down(void **state __attribute__((unused)))
{
    rig_close(rig);
    return sem_destroy(&gate) | sem_destroy(&entered) | sem_destroy(&freed);
}

static struct job plain(uint64_t topic, int32_t max_tokens)
{
    return (struct job){.topic = topic,
                        .params = {.n_prompt = 70,
                                   .max_tokens = max_tokens,
                                   .sampling = {.temperature = 1, .top_p = 1, .repetition_penalty = 1.2f}}};
}

static void open_gate(int n_times)
{
    for (int i = 0; i < n_times; i++)
        sem_post(&gate);
}

/* A long neighbour needs the whole pool, so the masked request is preempted as it waits. */
TEST(others_finish_while_a_mask_is_late)
{
    const int32_t neighbour_lens[] = {30, RIG_MAX_LEN};
    for (size_t i = 0; i < ARRAY_LEN(neighbour_lens); i++) {
        struct job masked = plain(1, 20), neighbour = plain(2, neighbour_lens[i]);
        masked.is_masked = true;
        masked.mask_gate = &gate;
        masked.params.priority = 1;
        const struct answer expected[] = {rig_reference(rig, &masked), rig_reference(rig, &neighbour)};
        rig_start(rig, small);
        open_gate(3);
        rig_submit(rig, &masked, 1);
        rig_await_token(rig, &masked);
        rig_run(rig, &neighbour, 1);
        assert_in_range(masked.answer.n_tokens, 70 + 1, 70 + 3);
        open_gate(17);
        rig_await_end(rig, &masked, 1);
        assert_memory_equal(&masked.answer, &expected[0], sizeof(struct answer));
        assert_memory_equal(&neighbour.answer, &expected[1], sizeof(struct answer));
        assert_int_equal(rig_await_idle(rig).n_preemptions, i);
    }
}

TEST(a_masked_token_takes_no_row_and_no_graph_of_its_own)
{
    rig_start(rig, small);
    struct deferred_counts before = deferred_device_counts(rig->device);
    struct job job = plain(1, 30);
    job.is_masked = true;
    rig_run(rig, &job, 1);
    assert_int_equal(rig_await_idle(rig).step_rows.sum, 70 + 29);
    assert_int_equal(deferred_device_counts(rig->device).n_graph_launches - before.n_graph_launches, 29);
}

/* Allows one token at a time, from a list. One past the vocabulary allows nothing, and -1 fails. */
static int follow_script(void *context, int32_t last_token, uint32_t *mask, struct error *err)
{
    (void)last_token;
    int32_t token = *(*(const int32_t **)context)++;
    if (token < 0)
        return error_set(err, ENOMEM, "the script has run out");
    mask[token / 32] |= 1u << token % 32;
    return 0;
}

static struct job scripted(const int32_t **script)
{
    struct job job = plain(1, 10);
    job.params.mask = (struct mask_source){.fill = follow_script, .context = script};
    return job;
}

TEST(a_mask_that_fails_or_allows_nothing_ends_its_own_request)
{
    const struct {
        int32_t script[3], n_tokens;
        const char *words;
    } cases[] = {
        {{-1}, 0, "the script has run out"},
        {{8, RIG_VOCAB_SIZE - 1, -1}, 2, "the script has run out"},
        {{8, RIG_VOCAB_SIZE}, 1, "no token can continue"},
    };
    rig_start(rig, small);
    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        const int32_t *script = cases[i].script;
        struct job jobs[] = {scripted(&script), plain(2, 10)};
        rig_run(rig, jobs, 2);
        assert_int_equal(jobs[0].answer.finish, FINISH_ERROR);
        assert_non_null(strstr(jobs[0].error, cases[i].words));
        assert_int_equal(jobs[0].answer.n_tokens, 70 + cases[i].n_tokens);
        assert_memory_equal(jobs[0].answer.tokens + 70, cases[i].script, cases[i].n_tokens * sizeof(int32_t));
        assert_int_equal(jobs[1].answer.finish, FINISH_LENGTH);
    }
    assert_null(rig_await_idle(rig).failure);
}

TEST(a_mask_that_allows_only_a_stop_token_overrules_min_tokens)
{
    rig_start(rig, small);
    const int32_t tokens[] = {8, 9, -1}, *script = tokens;
    struct job job = scripted(&script);
    job.params.stop_tokens = &tokens[1];
    job.params.n_stop_tokens = 1;
    job.params.min_tokens = 5;
    rig_run(rig, &job, 1);
    assert_int_equal(job.answer.finish, FINISH_STOP);
    assert_int_equal(job.answer.n_tokens, 70 + 2);
}

static int wait_at_gate(void *context, int32_t last_token, uint32_t *mask, struct error *err)
{
    (void)context, (void)last_token, (void)err;
    sem_post(&entered);
    sem_wait(&gate);
    mask[0] = 1;
    return 0;
}

static void note_freed(void *context)
{
    sem_post(context);
}

TEST(a_release_does_not_wait_for_the_mask_but_its_context_does)
{
    struct engine_limits one_slot = small;
    one_slot.max_num_seqs = 1;
    rig_start(rig, one_slot);
    struct job jobs[] = {plain(1, 10), plain(2, 10)};
    jobs[0].params.mask = (struct mask_source){wait_at_gate, note_freed, &freed};
    jobs[1].params.max_tokens = -1;
    assert_int_equal(rig_try_submit(rig, jobs, 2, &(struct error){0}), -EINVAL);

    jobs[1].params.max_tokens = 10;
    rig_submit(rig, jobs, 2);
    sem_wait(&entered);
    rig_cancel(rig, &jobs[0]);
    rig_await_end(rig, jobs, 2);
    assert_int_equal(jobs[1].answer.finish, FINISH_LENGTH);
    assert_int_equal(sem_trywait(&freed), -1);
    open_gate(1);
    sem_wait(&freed);
}

TEST(faults_reach_a_masked_request_at_every_wait)
{
    struct job job = plain(1, 10);
    job.is_masked = true;
    job.params.sampling.seed = DEFERRED_FAULTY_SEED + 70 + 4;
    rig_start(rig, small);
    rig_run(rig, &job, 1);
    assert_non_null(strstr(job.error, "not finite"));
    assert_int_equal(job.answer.n_tokens, 70 + 4);

    for (int n_waits = 1; n_waits <= 4; n_waits++) { /* Steps and draws by turns. */
        rig_close(rig);
        rig = rig_open(deferred_device_open(), RIG_HYBRID);
        rig_start(rig, small);
        deferred_device_allow(rig->device, n_waits);
        rig_submit(rig, &job, 1);
        deferred_device_await_stall(rig->device);
        deferred_device_break(rig->device);
        deferred_device_allow(rig->device, -1);
        rig_await_end(rig, &job, 1);
        assert_string_equal(job.error, "the device failed: it was unplugged");
        rig_await_idle(rig);
    }
}

int main(void)
{
#define RIGGED(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)
    const struct CMUnitTest tests[] = {
        RIGGED(others_finish_while_a_mask_is_late),
        RIGGED(a_masked_token_takes_no_row_and_no_graph_of_its_own),
        RIGGED(a_mask_that_fails_or_allows_nothing_ends_its_own_request),
        RIGGED(a_mask_that_allows_only_a_stop_token_overrules_min_tokens),
        RIGGED(a_release_does_not_wait_for_the_mask_but_its_context_does),
        RIGGED(faults_reach_a_masked_request_at_every_wait),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
