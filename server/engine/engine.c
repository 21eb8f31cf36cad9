/* The step loop and the lock. Callers and the engine's thread meet in the scheduler, which one mutex guards.
 * The thread drops it whenever it touches the device. */
#include "server/engine/engine.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <time.h>

#include "base/log.h"
#include "server/engine/runner.h"
#include "server/engine/scheduler.h"
#include "server/engine/sizing.h"
#include "server/model/model.h"

struct engine {
    struct engine_options options;
    int32_t vocab_size;
    struct runner *runner;
    pthread_t thread;

    pthread_mutex_t lock; /* Guards all below. */
    pthread_cond_t has_work;
    struct scheduler *scheduler;
    int64_t progress_ns; /* When a step last ended, or work came to an idle engine. */
    bool is_stopping;
    struct error failure; /* Its code is 0 until the device fails. */
};

static int64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static bool is_idle(const struct engine_stats *stats)
{
    return stats->n_waiting == 0 && stats->n_running == 0;
}

/* The engine's thread. Its functions are entered and left with the lock held. */

static bool launch_step(struct engine *engine)
{
    struct step *step = runner_next_step(engine->runner);
    if (!step || !scheduler_plan(engine->scheduler, step, now_ns()))
        return false;
    pthread_mutex_unlock(&engine->lock);
    runner_launch(engine->runner);
    pthread_mutex_lock(&engine->lock);
    return true;
}

static void complete_step(struct engine *engine)
{
    const struct step *step;
    struct error err;
    pthread_mutex_unlock(&engine->lock);
    int rc = runner_wait(engine->runner, &step, &err);
    pthread_mutex_lock(&engine->lock);

    engine->progress_ns = now_ns();
    bool has_just_failed = rc < 0 && !engine->failure.code;
    if (has_just_failed) {
        error_format(&engine->failure, EIO, "the device failed: %s", err.message);
        scheduler_fail(engine->scheduler, engine->failure.message, engine->progress_ns);
    }
    scheduler_complete(engine->scheduler, step, engine->progress_ns);
    if (!has_just_failed && !scheduler_has_news(engine->scheduler))
        return;

    pthread_mutex_unlock(&engine->lock);
    if (has_just_failed)
        log_error("%s", engine->failure.message);
    engine->options.wake(engine->options.wake_context);
    pthread_mutex_lock(&engine->lock);
}

/* It waits for a step only once the next is queued behind it, so the device never waits for the host. */
static void *run(void *argument)
{
    struct engine *engine = argument;
    pthread_mutex_lock(&engine->lock);
    for (;;) {
        if (launch_step(engine))
            continue;
        if (runner_is_busy(engine->runner))
            complete_step(engine);
        else if (engine->is_stopping)
            break;
        else
            pthread_cond_wait(&engine->has_work, &engine->lock);
    }
    pthread_mutex_unlock(&engine->lock);
    return NULL;
}

/* Start and stop */

/* Runs prefill, scoring and decode once, on a scheduler of its own that leaves no trace in the counters.
 * The first caller then finds the kernels loaded, and a device that cannot run them fails the start. */
static int warm_up(struct engine *engine, struct error *err)
{
    struct engine_limits limits = engine->options.limits;
    limits.max_model_len = MIN(limits.max_model_len, PAGE_TOKENS);
    limits.kv_cache_tokens = PAGE_TOKENS;
    struct request_params params = {
        .prompt = (const int32_t[]){0, 0},
        .n_prompt = MIN(limits.max_model_len, 2),
        .max_tokens = 2,
        .sampling = {.top_p = 1, .repetition_penalty = 1},
        .score_prompt = true,
    };
    struct scheduler *scheduler = scheduler_new(&limits);
    if (!scheduler)
        return error_set(err, ENOMEM, "out of host memory for the engine");
    struct request *request;
    int rc = request_new(&request, &params, &limits, engine->vocab_size, err);
    if (rc < 0)
        goto free_scheduler;

    scheduler_add(scheduler, &request, 1, now_ns());
    while (scheduler_plan(scheduler, runner_next_step(engine->runner), now_ns())) {
        const struct step *step;
        runner_launch(engine->runner);
        if (runner_wait(engine->runner, &step, err)) {
            rc = error_wrap(err, "the warm-up step failed");
            scheduler_fail(scheduler, err->message, now_ns());
        }
        scheduler_complete(scheduler, step, now_ns());
    }
    scheduler_release(scheduler, request);
free_scheduler:
    scheduler_free(scheduler);
    return rc;
}

static void free_engine(struct engine *engine)
{
    scheduler_free(engine->scheduler);
    runner_free(engine->runner);
    pthread_cond_destroy(&engine->has_work);
    pthread_mutex_destroy(&engine->lock);
    free(engine);
}

static int set_up(struct engine *engine, struct device *device, struct model *model, struct error *err)
{
    struct engine_limits *limits = &engine->options.limits;
    if (sizing_resolve(limits, device, model, err) ||
        runner_new(&engine->runner, device, model, limits, err) || warm_up(engine, err))
        return error_status(err);
    engine->scheduler = scheduler_new(limits);
    if (!engine->scheduler)
        return error_set(err, ENOMEM, "out of host memory for the engine");
    int rc = pthread_create(&engine->thread, NULL, run, engine);
    if (rc)
        return error_set(err, rc, "cannot start the engine's thread: %m");
    pthread_setname_np(engine->thread, "engine");
    return 0;
}

int engine_start(struct engine **out, struct device *device, struct model *model,
                 const struct engine_options *options, struct error *err)
{
    struct engine *engine = malloc(sizeof(*engine));
    if (!engine)
        return error_set(err, ENOMEM, "out of host memory for the engine");
    *engine = (struct engine){
        .options = *options,
        .vocab_size = model_info(model)->vocab_size,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .has_work = PTHREAD_COND_INITIALIZER,
    };
    if (set_up(engine, device, model, err)) {
        free_engine(engine);
        return error_status(err);
    }
    *out = engine;
    return 0;
}

void engine_stop(struct engine *engine)
{
    if (!engine)
        return;
    pthread_mutex_lock(&engine->lock);
    engine->is_stopping = true;
    pthread_cond_signal(&engine->has_work);
    pthread_mutex_unlock(&engine->lock);
    pthread_join(engine->thread, NULL);
    free_engine(engine);
}

const struct engine_limits *engine_limits(const struct engine *engine)
{
    return &engine->options.limits;
}

/* The callers' side */

static int enqueue(struct engine *engine, struct request **requests, int32_t n_requests, struct error *err)
{
    int rc = 0;
    pthread_mutex_lock(&engine->lock);
    int64_t now = now_ns();
    struct engine_stats stats = scheduler_stats(engine->scheduler);
    if (is_idle(&stats))
        engine->progress_ns = now;
    if (engine->failure.code)
        rc = error_set(err, EIO, "%s", engine->failure.message);
    else if (!scheduler_add(engine->scheduler, requests, n_requests, now))
        rc = error_set(err, EAGAIN, "the queue is full; try again shortly");
    pthread_cond_signal(&engine->has_work);
    pthread_mutex_unlock(&engine->lock);
    return rc;
}

int engine_submit(struct engine *engine, const struct request_params *params, int32_t n_requests,
                  struct request **out, struct error *err)
{
    const struct engine_limits *limits = &engine->options.limits;
    if (n_requests - limits->max_num_seqs > limits->max_queue)
        return error_set(err, E2BIG, "%d sequences are more than the %d that the server takes at once",
                         n_requests, limits->max_num_seqs + limits->max_queue);
    int32_t n_made = 0;
    while (n_made < n_requests &&
           request_new(&out[n_made], &params[n_made], limits, engine->vocab_size, err) == 0)
        n_made++;
    if (n_made == n_requests && enqueue(engine, out, n_requests, err) == 0)
        return 0;
    while (n_made > 0) {
        request_free(out[--n_made]);
        out[n_made] = NULL;
    }
    return error_status(err);
}

void engine_release(struct engine *engine, struct request *request)
{
    pthread_mutex_lock(&engine->lock);
    scheduler_release(engine->scheduler, request);
    pthread_mutex_unlock(&engine->lock);
}

void engine_reset_prefix_cache(struct engine *engine)
{
    pthread_mutex_lock(&engine->lock);
    scheduler_reset_prefix_cache(engine->scheduler);
    pthread_mutex_unlock(&engine->lock);
}

bool engine_poll(struct engine *engine, struct request_update *out)
{
    pthread_mutex_lock(&engine->lock);
    bool found = scheduler_poll(engine->scheduler, out);
    pthread_mutex_unlock(&engine->lock);
    return found;
}

struct engine_stats engine_stats(struct engine *engine)
{
    pthread_mutex_lock(&engine->lock);
    struct engine_stats stats = scheduler_stats(engine->scheduler);
    stats.stalled_ns = is_idle(&stats) ? 0 : now_ns() - engine->progress_ns;
    stats.failure = engine->failure.code ? engine->failure.message : NULL;
    pthread_mutex_unlock(&engine->lock);
    return stats;
}
