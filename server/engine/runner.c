#include "server/engine/runner.h"

#include <assert.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "server/engine/cache/cache_memory.h"
#include "server/engine/history_memory.h"
#include "server/engine/packer.h"
#include "server/engine/speculate/drafter.h"

enum {
    MAX_SCORED_ROWS = 128, /* Prompt rows whose logits exist at once. */
    MAX_GRAPHS = 128,
    MAX_SHORT_GRAPH_ROWS = 8, /* In a larger batch, a launch more or less for each layer hardly shows. */
};
static_assert(MAX_SCORED_ROWS % LOGIT_ROW_ALIGNMENT == 0, "scored rows must stay aligned");

/* A step that may be in flight, with the pinned memory that its copies use. */
struct step_buffers {
    struct step step;
    struct device_event *done;
    char *inputs;
    struct sample_result *results;
};

struct graph {
    struct decode_shape shape;
    struct device_graph *decode;
};

struct runner {
    struct device *device;
    struct model *model;
    struct engine_limits limits;
    struct history_memory *history;
    struct sampler *sampler;
    struct drafter *drafter; /* NULL without a draft. */
    struct cache_memory *cache;
    struct step_observer observer;

    /* Device memory. The stream runs in order, so all steps share it. */
    char *inputs;
    struct sample_result *results;

    struct graph graphs[MAX_GRAPHS]; /* Those without runs first; then by rising n_rows, then max_len. */
    int32_t n_graphs;

    struct step_buffers ring[MAX_STEPS_IN_FLIGHT]; /* ring_size of them are in use. */
    int32_t ring_size, oldest, n_in_flight;
    bool is_drawing;
    int32_t n_steps_before_draws;
};

/* Memory */

struct sizes {
    size_t inputs_bytes, results_bytes;
};

static struct sizes sizes_for(const struct engine_limits *limits)
{
    return (struct sizes){
        .inputs_bytes = packer_max_size_bytes(limits),
        .results_bytes = (size_t)packer_max_results(limits) * sizeof(struct sample_result),
    };
}

static struct model_limits model_limits_for(const struct engine_limits *limits)
{
    return (struct model_limits){
        .max_prefill_rows = limits->max_num_batched_tokens,
        .max_decode_rows = max_decode_rows(limits),
        .max_logit_rows = MAX(max_decode_rows(limits), MAX_SCORED_ROWS),
        .max_len = limits->max_model_len,
        .n_slots = limits->max_num_seqs,
        .max_draft_seqs = MAX_DRAFT_SEQS,
    };
}

size_t runner_size_bytes(const struct model *model, const struct engine_limits *limits)
{
    struct sizes sizes = sizes_for(limits);
    struct model_limits model_limits = model_limits_for(limits);
    return sizes.inputs_bytes + sizes.results_bytes +
           history_memory_size_bytes(limits, model_info(model)->vocab_size) +
           (limits->has_draft ? drafter_size_bytes(limits) : 0) +
           sampler_size_bytes(limits->max_num_seqs, model_info(model)->vocab_size) +
           cache_memory_size_bytes(model_cache_layout(model), limits) +
           model_activations_size_bytes(model, &model_limits);
}

static bool allocate_buffers(struct runner *runner, struct step_buffers *buffers, const struct sizes *sizes)
{
    struct device *device = runner->device;
    *buffers = (struct step_buffers){
        .step.segments = calloc((size_t)runner->limits.max_num_seqs, sizeof(struct segment)),
        .done = device->ops->event_new(device),
        .inputs = device->ops->alloc_host(device, sizes->inputs_bytes),
        .results = device->ops->alloc_host(device, sizes->results_bytes),
    };
    return buffers->step.segments && buffers->done && buffers->inputs && buffers->results;
}

static int allocate(struct runner *runner, const struct pool_layout *pools, struct error *err)
{
    struct device *device = runner->device;
    const struct engine_limits *limits = &runner->limits;
    struct sizes sizes = sizes_for(limits);
    for (int32_t i = 0; i < runner->ring_size; i++)
        if (!allocate_buffers(runner, &runner->ring[i], &sizes))
            return error_set(err, ENOMEM, "out of host memory for the engine; lower --max-num-seqs");

    runner->inputs = device->ops->alloc(device, sizes.inputs_bytes);
    runner->results = device->ops->alloc(device, sizes.results_bytes);
    runner->history = history_memory_new(device, limits, model_info(runner->model)->vocab_size);
    if (runner->history)
        runner->sampler =
            sampler_new(device, limits->max_num_seqs, history_memory_on_device(runner->history));
    if (!runner->inputs || !runner->results || !runner->sampler)
        return error_set(err, ENOMEM, "out of device memory for the engine; lower --max-num-seqs");

    struct model_limits model_limits = model_limits_for(limits);
    struct error cause;
    const struct cache_layout *cache = model_cache_layout(runner->model);
    int32_t n_units[MAX_CACHE_GROUPS] = {0};
    cache_memory_count_units(n_units, cache, pools, limits);
    if (model_reserve(runner->model, &model_limits, n_units, &cause))
        return error_set(err, cause.code, "%s; lower --kv-cache-tokens%s", cause.message,
                         device->kind == DEVICE_CPU ? "" : " or --gpu-memory-utilization");
    runner->cache = cache_memory_new(device, cache, pools, limits);
    if (!runner->cache)
        return error_set(err, ENOMEM,
                         "out of memory for the page tables; lower --max-num-seqs or --max-model-len");
    device->ops->zero(device, runner->results, sizes.results_bytes); /* Downloads cover gaps too. */
    return device->ops->synchronize(device, err);
}

static int start_drafter(struct runner *runner, struct error *err)
{
    const struct drafter_parts parts = {
        .device = runner->device,
        .model = runner->model,
        .limits = &runner->limits,
        .sampler = runner->sampler,
        .history = history_memory_on_device(runner->history),
        .page_tables = cache_memory_page_tables(runner->cache),
    };
    return runner->limits.has_draft ? drafter_new(&runner->drafter, &parts, err) : 0;
}

/* Passes */

static struct packed_step pack(const struct runner *runner, struct step_buffers *buffers,
                               struct decode_shape shape)
{
    struct packer packer = {
        .sampler = runner->sampler,
        .host_block = buffers->inputs,
        .device_block = runner->inputs,
        .host_results = buffers->results,
        .page_table_stride = page_table_stride(&runner->limits),
        .padding_slot = runner->limits.max_num_seqs,
    };
    struct packed_step packed = packer_pack(&packer, &buffers->step, shape);
    packed.layout.history = history_memory_on_device(runner->history);
    packed.layout.lookup = model_info(runner->model)->speculation.lookup;
    return packed;
}

static void sample_rows(struct runner *runner, const struct logit_rows *wanted, enum row_kind kind,
                        int32_t max_rows)
{
    for (int32_t first = 0; first < wanted->n_rows; first += max_rows) {
        int32_t n_rows = MIN(wanted->n_rows - first, max_rows);
        sampler_run(runner->sampler, runner->results + wanted->first_result + first,
                    model_logits(runner->model, kind, wanted->rows + first, n_rows), wanted->params + first,
                    n_rows);
    }
}

/* Follows a pass's last layer. Sampled rows are few in either pass, so they always take the head as decode rows do. */
static void end_pass(struct runner *runner, const struct pass *pass)
{
    sample_rows(runner, &pass->sampled, ROWS_DECODE, max_decode_rows(&runner->limits));
    sample_rows(runner, &pass->scored, ROWS_PREFILL, MAX_SCORED_ROWS);
    if (runner->drafter)
        drafter_absorb(runner->drafter, &pass->batch);
}

static void run_decode(struct runner *runner, const struct packed_step *packed)
{
    const struct pass *pass = &packed->decode;
    if (pass->batch.n_rows == 0)
        return;
    runner->device->core->lay_out_runs(runner->device, &packed->layout);
    model_forward(runner->model, &pass->batch, cache_memory_page_tables(runner->cache), pass->tokens);
    end_pass(runner, pass);
}

/* Each slice uploads the pass's arrays again, so only the model keeps anything of a suspended pass. */
static void run_prefill(struct runner *runner, const struct pass *pass, const struct step *step)
{
    if (pass->batch.n_rows == 0)
        return;
    model_forward_layers(runner->model, &pass->batch, cache_memory_page_tables(runner->cache), pass->tokens,
                         step->slice, pass->sampled.n_rows > 0 || pass->scored.n_rows > 0);
    if (!step->suspends_prefill)
        end_pass(runner, pass);
}

/* Graphs */

/* 1, 2, 4, 8, 16, then every 16 rows up to 128, then four sizes to each doubling. */
static int32_t next_graph_size(int32_t n_rows)
{
    int32_t increment = MIN(n_rows, 16);
    while (increment * 8 <= n_rows)
        increment *= 2;
    return n_rows + increment;
}

static int capture_graph(struct runner *runner, struct decode_shape shape, struct error *err)
{
    struct device *device = runner->device;
    const struct packed_step packed = pack(runner, &runner->ring[0], shape);

    assert(runner->n_graphs < MAX_GRAPHS);
    struct graph *graph = &runner->graphs[runner->n_graphs];
    *graph = (struct graph){.shape = shape};
    device->graphs->begin(device);
    run_decode(runner, &packed);
    if (device->graphs->end(device, &graph->decode, err))
        return error_wrap(err, "cannot capture the decode pass of %d rows", shape.n_rows);
    runner->n_graphs++;
    return 0;
}

/* Shorter rows need fewer launches: none for a sparse model's selection, and one alone for attention. So a size has a
 * graph for each of those bounds that lies within the next. */
static int capture_lengths(struct runner *runner, int32_t n_rows, bool has_runs, struct error *err)
{
    const int32_t max_len = runner->limits.max_model_len,
                  first_sparse = model_info(runner->model)->first_sparse;
    const int32_t dense_len = first_sparse > 0 ? MIN(first_sparse, max_len) : max_len;
    const int32_t short_len = n_rows <= MAX_SHORT_GRAPH_ROWS ? SHORT_DECODE_LEN : dense_len;
    const int32_t lengths[] = {short_len, dense_len, max_len, INT32_MAX};
    for (size_t i = 0; i + 1 < ARRAY_LEN(lengths); i++)
        if (lengths[i] < lengths[i + 1] &&
            capture_graph(runner, (struct decode_shape){n_rows, lengths[i], has_runs}, err))
            return error_status(err);
    return 0;
}

static int capture_sizes(struct runner *runner, int32_t max_rows, bool has_runs, struct error *err)
{
    for (int32_t n_rows = 0; n_rows < max_rows;) {
        n_rows = n_rows == 0 ? 1 : MIN(next_graph_size(n_rows), max_rows);
        if (capture_lengths(runner, n_rows, has_runs, err))
            return error_status(err);
    }
    return 0;
}

/* Replays are rare and take few steps, so they get no graphs of their own. */
static int capture_graphs(struct runner *runner, struct error *err)
{
    if (capture_sizes(runner, runner->limits.max_num_seqs, false, err))
        return error_status(err);
    return capture_sizes(runner, runner->limits.max_guesses > 0 ? MAX_GUESSING_ROWS : 0, true, err);
}

/* NULL if the step has no decode rows or no graph fits it. */
static const struct graph *graph_for(const struct runner *runner, struct decode_shape needed)
{
    for (int32_t i = 0; needed.n_rows > 0 && i < runner->n_graphs; i++) {
        const struct decode_shape *shape = &runner->graphs[i].shape;
        if (shape->has_runs == needed.has_runs && shape->n_rows >= needed.n_rows &&
            shape->max_len >= needed.max_len)
            return &runner->graphs[i];
    }
    return NULL;
}

int runner_new(struct runner **out, struct device *device, struct model *model,
               const struct engine_limits *limits, const struct pool_layout *pools,
               struct step_observer observer, struct error *err)
{
    struct runner *runner = malloc(sizeof(*runner));
    if (!runner)
        return error_set(err, ENOMEM, "out of host memory for the engine");
    *runner = (struct runner){
        .device = device,
        .model = model,
        .limits = *limits,
        .observer = observer,
        /* The CPU runs a step as it is queued, so a second would only hold back the first one's tokens. */
        .ring_size = device->kind == DEVICE_CPU ? 1 : MAX_STEPS_IN_FLIGHT,
    };
    if (allocate(runner, pools, err) || start_drafter(runner, err) ||
        (device->graphs && capture_graphs(runner, err))) {
        runner_free(runner);
        return error_status(err);
    }
    *out = runner;
    return 0;
}

void runner_free(struct runner *runner)
{
    if (!runner)
        return;
    assert(runner->n_in_flight == 0 && !runner->is_drawing);
    struct device *device = runner->device;
    for (int32_t i = 0; i < runner->n_graphs; i++)
        device->graphs->free(device, runner->graphs[i].decode);
    for (struct step_buffers *buffers = runner->ring; buffers < runner->ring + runner->ring_size; buffers++) {
        free(buffers->step.segments);
        if (buffers->done)
            device->ops->event_free(device, buffers->done);
        device->ops->free_host(device, buffers->inputs);
        device->ops->free_host(device, buffers->results);
    }
    device->ops->free(device, runner->inputs);
    device->ops->free(device, runner->results);
    cache_memory_free(runner->cache);
    drafter_free(runner->drafter);
    sampler_free(runner->sampler);
    history_memory_free(runner->history);
    free(runner);
}

/* Steps */

static struct step_buffers *next_buffers(struct runner *runner)
{
    return &runner->ring[(runner->oldest + runner->n_in_flight) % runner->ring_size];
}

struct step *runner_next_step(struct runner *runner)
{
    return runner->n_in_flight < runner->ring_size ? &next_buffers(runner)->step : NULL;
}

void runner_launch(struct runner *runner)
{
    struct device *device = runner->device;
    struct step_buffers *buffers = next_buffers(runner);
    const struct step *step = &buffers->step;
    runner->n_in_flight++;

    cache_memory_before_passes(runner->cache, step);
    history_memory_start_requests(runner->history, step);
    sampler_start_requests(runner->sampler, step);

    const struct decode_shape needed = packer_decode_shape(step);
    const struct graph *graph = graph_for(runner, needed);
    struct packed_step packed = pack(runner, buffers, graph ? graph->shape : needed);
    device->ops->upload(device, runner->inputs, buffers->inputs, packed.size_bytes);
    if (runner->drafter)
        drafter_guess(runner->drafter, step);
    runner->observer.before_passes(runner->observer.context, step);
    if (graph)
        device->graphs->launch(device, graph->decode);
    else
        run_decode(runner, &packed);
    run_prefill(runner, &packed.prefill, step);
    cache_memory_after_passes(runner->cache, step);
    runner->observer.after_passes(runner->observer.context, step, packed.decode.batch.n_rows);
    if (packed.n_results > 0)
        device->ops->download(device, buffers->results, runner->results,
                              (size_t)packed.n_results * sizeof(struct sample_result));
    device->ops->event_record(device, buffers->done);
}

struct draws *runner_next_draws(struct runner *runner)
{
    return !runner->is_drawing && runner_next_step(runner) ? sampler_draws(runner->sampler) : NULL;
}

void runner_launch_draws(struct runner *runner)
{
    runner->is_drawing = true;
    runner->n_steps_before_draws = runner->n_in_flight;
    sampler_launch(runner->sampler);
}

const struct step *runner_oldest_step(const struct runner *runner)
{
    return runner->n_in_flight > 0 ? &runner->ring[runner->oldest].step : NULL;
}

bool runner_draws_are_due(const struct runner *runner)
{
    return runner->is_drawing && runner->n_steps_before_draws == 0;
}

int runner_wait_draws(struct runner *runner, const struct draws **out, struct error *err)
{
    assert(runner_draws_are_due(runner));
    runner->is_drawing = false;
    *out = sampler_draws(runner->sampler);
    return sampler_wait(runner->sampler, err);
}

int runner_wait(struct runner *runner, const struct step **out, struct error *err)
{
    assert(runner->n_in_flight > 0 && !runner_draws_are_due(runner));
    runner->n_steps_before_draws -= runner->is_drawing;
    struct step_buffers *buffers = &runner->ring[runner->oldest];
    runner->oldest = (runner->oldest + 1) % runner->ring_size;
    runner->n_in_flight--;
    *out = &buffers->step;
    int rc = runner->device->ops->event_wait(runner->device, buffers->done, err);
    for (int32_t i = 0; rc == 0 && i < buffers->step.n_decode; i++)
        segment_settle(&buffers->step.segments[i]);
    runner->observer.after_wait(runner->observer.context, &buffers->step, rc == 0);
    return rc;
}
