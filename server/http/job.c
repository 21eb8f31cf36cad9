#include "server/http/job.h"

#include "base/macros.h"
#include "server/http/output.h"
#include "server/http/prompts.h"
#include "server/http/random.h"

#include <assert.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static_assert(API_MAX_TOP_LOGPROBS <= (int)MAX_TOP_LOGPROBS, "the device cannot report that many");

enum { LARGE_BODY_BYTES = 1 << 20 };

/* One prompt on its way through the engine. */
struct sequence {
    struct job *job;
    struct request *request; /* NULL before it is submitted and after it is released. */
    struct output output;
    int64_t last_token_ns;
    bool heard_from, finished;
    bool has_news; /* Its choice holds something for a stream. */

    /* Writing out the logprobs of a long prompt would hold up the loop, so a worker does it. */
    bool scoring;
    struct scored_tokens prompt_scores;
    uv_work_t work;
};

enum job_state {
    JOB_WAITING,   /* Its body is large, and other large ones have their share of the workers. */
    JOB_PREPARING, /* A worker has everything from `body` down. */
    JOB_RUNNING,
    JOB_DONE,
    JOB_FAILED, /* See `error`. */
};

struct job {
    struct jobs *jobs;
    const struct service *service;
    LIST_ENTRY(job) link;
    struct call *call; /* NULL once it has ended. */
    int64_t started_ns;
    enum job_state state;
    struct api_error error;
    bool is_large, submitted;
    int n_working; /* Items on the workers' queue. */
    uv_work_t work;

    struct buffer body; /* The request's; then the reply's, if it needs no engine. */
    enum api_kind kind;
    char id[UNIQUE_ID_BYTES + 1];
    bool refused;
    struct api_error refusal;
    struct api_request request;
    struct api_reply reply;
    struct sequence *sequences;
    size_t n_sequences, n_unfinished;
};

/* Ending */

static void free_if_unused(struct job *job)
{
    if (job->call || job->n_working > 0)
        return;
    for (size_t i = 0; i < job->n_sequences; i++)
        output_free(&job->sequences[i].output);
    free(job->sequences);
    api_reply_free(&job->reply);
    api_request_free(&job->request);
    buffer_free(&job->body);
    LIST_REMOVE(job, link);
    free(job);
}

/* The engine owns the prompt's scores, so a request is kept for as long as a worker reads them. */
static void release_if_finished(struct sequence *sequence)
{
    if (!sequence->finished || sequence->scoring || !sequence->request)
        return;
    engine_release(sequence->job->service->engine, sequence->request);
    sequence->request = NULL;
}

static void finish(struct sequence *sequence, enum outcome outcome)
{
    sequence->finished = true;
    sequence->job->n_unfinished--;
    sequence->job->jobs->metrics->n_outcomes[outcome]++;
    release_if_finished(sequence);
}

static void cancel(struct job *job, enum outcome outcome)
{
    if (job->state == JOB_PREPARING && job->n_working > 0)
        uv_cancel((uv_req_t *)&job->work); /* Fails harmlessly once the work has begun. */
    if (job->state != JOB_RUNNING)
        return;
    for (size_t i = 0; i < job->n_sequences; i++)
        if (!job->sequences[i].finished)
            finish(&job->sequences[i], outcome);
}

static void fail(struct job *job, const struct api_error *err)
{
    if (!job->call || job->state == JOB_DONE || job->state == JOB_FAILED)
        return;
    cancel(job, OUTCOME_ERROR);
    job->state = JOB_FAILED;
    job->error = *err;
    if (job->call->status == 0)
        call_refuse(job->call, err);
    else
        call_wake(job->call);
}

void jobs_fail(struct jobs *jobs, const struct api_error *err)
{
    for (struct job *job = LIST_FIRST(&jobs->all); job; job = LIST_NEXT(job, link))
        fail(job, err);
}

void job_end(struct job *job)
{
    cancel(job, OUTCOME_ABORT);
    job->call = NULL;
    free_if_unused(job);
}

void job_describe(const struct job *job, struct buffer *out)
{
    const struct api_usage *usage = &job->reply.usage;
    if (job->submitted)
        buffer_printf(out, " prompt=%" PRId64 " cached=%" PRId64 " generated=%" PRId64,
                      usage->n_prompt_tokens, usage->n_cached_tokens, usage->n_completion_tokens);
    if (job->state == JOB_FAILED && job->error.param)
        buffer_printf(out, " param=%s", job->error.param);
    if (job->state == JOB_FAILED && job->error.status >= HTTP_INTERNAL_ERROR)
        buffer_printf(out, " error=\"%s\"", job->error.message);
}

/* Replying */

static void report_progress(struct job *job)
{
    if (!job->call || job->state != JOB_RUNNING)
        return;
    if (job->n_unfinished == 0 && job->n_working == 0)
        job->state = JOB_DONE;
    if (job->request.stream) {
        call_wake(job->call);
    } else if (job->state == JOB_DONE) {
        api_write_reply(&job->body, &job->reply);
        call_respond(job->call, "application/json", &job->body);
    }
}

bool job_pull(struct job *job, struct buffer *out)
{
    for (size_t i = 0; i < job->n_sequences; i++) {
        struct sequence *sequence = &job->sequences[i];
        if (sequence->has_news && !sequence->scoring) {
            api_write_chunk_event(out, &job->reply, i);
            sequence->has_news = false;
        }
    }
    if (job->state == JOB_RUNNING)
        return false;
    if (job->state == JOB_FAILED)
        api_write_error_event(out, &job->error);
    else if (job->request.include_usage)
        api_write_usage_event(out, &job->reply);
    api_write_done_event(out);
    return true;
}

/* The engine's updates */

static void score_prompt(uv_work_t *work)
{
    const struct sequence *sequence = work->data;
    output_score_prompt(&sequence->output, &sequence->prompt_scores);
}

static void after_score_prompt(uv_work_t *work, int status)
{
    (void)status;
    struct sequence *sequence = work->data;
    struct job *job = sequence->job;
    sequence->scoring = false;
    job->n_working--;
    release_if_finished(sequence);
    report_progress(job);
    free_if_unused(job);
}

static void take_first_update(struct sequence *sequence, const struct request_update *update)
{
    struct job *job = sequence->job;
    sequence->heard_from = true;
    job->reply.usage.n_cached_tokens += update->n_cached_tokens;
    if (update->scheduled_ns != 0)
        metrics_observe(job->jobs->metrics, LATENCY_QUEUE, update->scheduled_ns - update->submitted_ns, 1);
    if (job->request.echo && job->request.logprobs) {
        sequence->scoring = true;
        sequence->prompt_scores = update->prompt;
        sequence->work.data = sequence;
        job->n_working++;
        uv_queue_work(job->jobs->loop, &sequence->work, score_prompt, after_score_prompt);
    }
}

static void time_tokens(struct sequence *sequence, const struct request_update *update)
{
    struct metrics *metrics = sequence->job->jobs->metrics;
    int32_t n_gaps = update->output.n_tokens;
    if (n_gaps > 0 && sequence->last_token_ns == 0) {
        metrics_observe(metrics, LATENCY_FIRST_TOKEN, update->first_token_ns - sequence->job->started_ns, 1);
        sequence->last_token_ns = update->first_token_ns;
        n_gaps--;
    }
    if (n_gaps > 0) {
        metrics_observe(metrics, LATENCY_BETWEEN_TOKENS, update->updated_ns - sequence->last_token_ns,
                        n_gaps);
        sequence->last_token_ns = update->updated_ns;
    }
}

static void take_update(struct sequence *sequence, const struct request_update *update)
{
    struct job *job = sequence->job;
    if (sequence->finished)
        return;
    if (update->finish == FINISH_ERROR) {
        struct api_error err;
        api_error_format(&err, HTTP_INTERNAL_ERROR, NULL, NULL, "%s", update->error);
        fail(job, &err);
        return;
    }
    if (!sequence->heard_from)
        take_first_update(sequence, update);
    time_tokens(sequence, update);
    sequence->has_news = true;
    enum finish_reason reason = output_add_tokens(&sequence->output, &update->output, update->finish);
    if (reason != FINISH_NONE) {
        enum outcome outcome = reason == FINISH_STOP ? OUTCOME_STOP : OUTCOME_LENGTH;
        job->reply.choices[sequence - job->sequences].finish_reason = outcome_name(outcome);
        metrics_observe(job->jobs->metrics, LATENCY_REQUEST, update->updated_ns - job->started_ns, 1);
        finish(sequence, outcome);
    }
    report_progress(job);
}

void jobs_poll(struct jobs *jobs)
{
    struct request_update update;
    while (engine_poll(jobs->service->engine, &update))
        take_update(update.user, &update);
}

/* Submitting */

static struct request_params params_of(struct job *job, size_t index, const int32_t *stop_tokens,
                                       int32_t n_stop_tokens)
{
    const struct api_request *request = &job->request;
    const struct api_sampling *sampling = &request->sampling;
    return (struct request_params){
        .prompt = request->prompts[index].tokens,
        .n_prompt = (int32_t)request->prompts[index].n_tokens,
        .max_tokens = request->prompts[index].max_tokens,
        .stop_tokens = stop_tokens,
        .n_stop_tokens = n_stop_tokens,
        .sampling.seed = request->has_seed ? (uint64_t)request->seed : random_u64(),
        .sampling.top_k = sampling->top_k,
        .sampling.temperature = sampling->temperature,
        .sampling.top_p = sampling->top_p,
        .sampling.min_p = sampling->min_p,
        .sampling.repetition_penalty = sampling->repetition_penalty,
        .sampling.frequency_penalty = sampling->frequency_penalty,
        .sampling.presence_penalty = sampling->presence_penalty,
        .n_top_logprobs = request->n_top_logprobs,
        .score_prompt = request->echo && request->logprobs,
        .cache_salt = request->cache_salt[0] ? request->cache_salt : NULL,
        .user = &job->sequences[index],
    };
}

static int explain_rejection(const struct job *job, const struct error *cause, struct api_error *err)
{
    switch (cause->code) {
    case EAGAIN:
        return api_fail(err, HTTP_TOO_MANY_REQUESTS, NULL, NULL, "%s", cause->message);
    case ENOMEM:
        return api_out_of_memory(err);
    case EIO:
        return api_fail(err, HTTP_INTERNAL_ERROR, NULL, NULL, "%s", cause->message);
    default:
        return api_invalid(err, job->request.prompt_field, "%s", cause->message);
    }
}

static int submit(struct job *job, struct api_error *err)
{
    const struct model_info *info = job->service->info;
    int32_t stop_tokens[MAX_EOS_TOKENS + API_MAX_STOP_TOKENS], n_stop_tokens = 0;
    for (int32_t i = 0; i < info->n_eos_tokens && !job->request.ignore_eos; i++)
        stop_tokens[n_stop_tokens++] = info->eos_tokens[i];
    for (size_t i = 0; i < job->request.n_stop_tokens; i++)
        stop_tokens[n_stop_tokens++] = job->request.stop_tokens[i];

    int rc = 0;
    struct request_params *params = calloc(job->n_sequences, sizeof *params);
    struct request **requests = calloc(job->n_sequences, sizeof(struct request *));
    if (!params || !requests) {
        rc = api_out_of_memory(err);
        goto free_arrays;
    }
    for (size_t i = 0; i < job->n_sequences; i++)
        params[i] = params_of(job, i, stop_tokens, n_stop_tokens);
    struct error cause;
    if (engine_submit(job->service->engine, params, (int32_t)job->n_sequences, requests, &cause) < 0) {
        rc = explain_rejection(job, &cause, err);
        goto free_arrays;
    }
    for (size_t i = 0; i < job->n_sequences; i++)
        job->sequences[i].request = requests[i];
    job->n_unfinished = job->n_sequences;
    job->submitted = true;
    job->state = JOB_RUNNING;
free_arrays:
    free(requests);
    free(params);
    return rc;
}

/* Preparing, on a worker */

static int prepare_generation(struct job *job, struct api_error *err)
{
    const struct service *service = job->service;
    const struct api_request *request = &job->request;
    const struct api_envelope envelope = {
        .id = job->id, .model = service->model.names[0], .created_s = time(NULL)};
    job->sequences = calloc(request->n_prompts, sizeof *job->sequences);
    if (!job->sequences || !api_reply_init(&job->reply, request, &envelope))
        return api_out_of_memory(err);
    job->reply.with_token_ids |= !service->tokenizer; /* They are all that it has to say. */
    job->n_sequences = request->n_prompts;
    for (size_t i = 0; i < job->n_sequences; i++) {
        job->sequences[i].job = job;
        if (!output_init(&job->sequences[i].output, service->tokenizer, request, &job->reply, i))
            return api_out_of_memory(err);
    }
    return 0;
}

static void write_detokenized(struct job *job)
{
    struct buffer text = {0};
    prompt_decode(job->service->tokenizer, job->request.prompts, false, &text);
    api_write_detokenized(&job->body, (struct api_string){text.data, text.size_bytes});
    job->body.failed |= text.failed;
    buffer_free(&text);
}

static void prepare(uv_work_t *work)
{
    struct job *job = work->data;
    const struct service *service = job->service;
    int rc = api_request_parse(&job->request, job->kind, job->body.data, job->body.size_bytes,
                               &service->model, &job->refusal);
    buffer_free(&job->body);
    if (rc < 0 || prompts_encode(service, &job->request, &job->refusal) < 0)
        job->refused = true;
    else if (job->kind == API_TOKENIZE)
        api_write_tokenized(&job->body, job->request.prompts, engine_limits(service->engine)->max_model_len);
    else if (job->kind == API_DETOKENIZE)
        write_detokenized(job);
    else
        job->refused = prepare_generation(job, &job->refusal) < 0;
    api_request_drop_document(&job->request);
}

static void after_prepare(uv_work_t *work, int status);

static void start_preparing(struct job *job)
{
    job->state = JOB_PREPARING;
    job->n_working++;
    job->jobs->n_large_working += job->is_large;
    uv_queue_work(job->jobs->loop, &job->work, prepare, after_prepare);
}

/* A large body can take seconds, so half of the workers are kept for the others. */
static bool has_worker_for_large(const struct jobs *jobs)
{
    const char *n_workers = getenv("UV_THREADPOOL_SIZE"); /* libuv does not tell. */
    return jobs->n_large_working < MAX((n_workers ? strtol(n_workers, NULL, 10) : 4) / 2, 1);
}

static void start_oldest_waiting(struct jobs *jobs)
{
    struct job *oldest = NULL;
    for (struct job *job = LIST_FIRST(&jobs->all); job; job = LIST_NEXT(job, link))
        if (job->state == JOB_WAITING)
            oldest = job;
    if (oldest)
        start_preparing(oldest);
}

static void after_prepare(uv_work_t *work, int status)
{
    (void)status;
    struct job *job = work->data;
    job->n_working--;
    if (job->is_large) {
        job->jobs->n_large_working--;
        start_oldest_waiting(job->jobs);
    }
    if (!job->call || job->state != JOB_PREPARING) {
        free_if_unused(job);
    } else if (job->refused || (job->n_sequences > 0 && submit(job, &job->refusal) < 0)) {
        fail(job, &job->refusal);
    } else if (job->n_sequences == 0) {
        job->state = JOB_DONE;
        call_respond(job->call, "application/json", &job->body);
    } else if (job->request.stream) {
        call_stream(job->call);
    }
}

struct job *job_start(struct jobs *jobs, struct call *call, enum api_kind kind)
{
    struct job *job = malloc(sizeof *job);
    if (!job)
        return NULL;
    *job = (struct job){
        .jobs = jobs,
        .service = jobs->service,
        .call = call,
        .started_ns = call->started_ns,
        .state = JOB_WAITING,
        .is_large = call->body.size_bytes > LARGE_BODY_BYTES,
        .work.data = job,
        .body = call->body,
        .kind = kind,
    };
    call->body = (struct buffer){0};
    memcpy(job->id, call->unique_id, sizeof job->id);
    LIST_INSERT_HEAD(&jobs->all, job, link);
    if (!job->is_large || has_worker_for_large(jobs))
        start_preparing(job);
    return job;
}
