/* metrics: what /metrics reports, under vLLM's names so that its gateways and dashboards work unchanged.
 * As there, each prompt of a request counts as a request. Starts as {0}. Loop thread only. */
#pragma once
#include "base/buffer.h"
#include "server/engine/engine.h"

enum outcome { OUTCOME_STOP, OUTCOME_LENGTH, OUTCOME_ABORT, OUTCOME_ERROR, N_OUTCOMES };
enum latency {
    LATENCY_QUEUE,
    LATENCY_FIRST_TOKEN,
    LATENCY_BETWEEN_TOKENS,
    LATENCY_REQUEST,
    LATENCY_PREFILL,
    LATENCY_DECODE,
    LATENCY_PER_TOKEN,
    N_LATENCIES
};
enum { N_BUCKETS = 22, N_STATUSES = 600 };

struct histogram {
    uint64_t counts[N_BUCKETS + 1]; /* Not cumulative; the last has no upper bound. */
    double sum;
};

struct metrics {
    uint64_t n_outcomes[N_OUTCOMES];
    uint64_t n_responses[N_STATUSES];
    struct histogram latencies[N_LATENCIES];
    struct histogram prompt_lengths, answer_lengths;
};

const char *outcome_name(enum outcome outcome);

/* Records n_events that took duration_ns together. */
void metrics_observe(struct metrics *metrics, enum latency latency, int64_t duration_ns, int32_t n_events);

/* Records the lengths and phases of a request that has run to its end, with the update that ended it. */
void metrics_observe_end(struct metrics *metrics, const struct request_update *last, int32_t n_prompt_tokens,
                         int32_t n_generated_tokens);

/* Prometheus's text format. */
void metrics_write(struct buffer *out, const struct metrics *metrics, const struct engine_stats *stats,
                   const char *model_name);
