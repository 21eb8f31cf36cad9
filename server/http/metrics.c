#include "server/http/metrics.h"

#include "base/macros.h"
#include "kernels/tensors.h"
#include "proto/api_error.h"

#include <inttypes.h>

static const double bucket_bounds_s[N_LATENCY_BUCKETS] = {
    0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25,
    0.5,   1,      2.5,   5,      10,   20,    40,    80,   160,   640, 2560,
};

const char *outcome_name(enum outcome outcome)
{
    static const char *const names[N_OUTCOMES] = {"stop", "length", "abort", "error"};
    return names[outcome];
}

void metrics_observe(struct metrics *metrics, enum latency latency, int64_t duration_ns, int32_t n_events)
{
    struct histogram *histogram = &metrics->latencies[latency];
    double duration_s = (double)duration_ns / 1e9;
    int bucket = 0;
    while (bucket < N_LATENCY_BUCKETS && duration_s > bucket_bounds_s[bucket] * n_events)
        bucket++;
    histogram->counts[bucket] += (uint64_t)n_events;
    histogram->sum_s += duration_s;
}

struct page {
    struct buffer *out;
    const char *label; /* model_name="...", which every series has. */
};

static void write_label(struct buffer *out, const char *model_name)
{
    buffer_append_string(out, "model_name=\"");
    for (const char *c = model_name; *c; c++) {
        if (*c == '"' || *c == '\\' || *c == '\n')
            buffer_append_string(out, "\\");
        buffer_append(out, *c == '\n' ? "n" : c, 1);
    }
    buffer_append_string(out, "\"");
}

static void declare(const struct page *page, const char *name, const char *type, const char *help)
{
    buffer_printf(page->out, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

static void write_gauge(const struct page *page, const char *name, double value, const char *help)
{
    declare(page, name, "gauge", help);
    buffer_printf(page->out, "%s{%s} %.9g\n", name, page->label, value);
}

static void write_counter(const struct page *page, const char *name, uint64_t value, const char *help)
{
    declare(page, name, "counter", help);
    buffer_printf(page->out, "%s{%s} %" PRIu64 "\n", name, page->label, value);
}

static void write_histogram(const struct page *page, const char *name, const struct histogram *histogram,
                            const char *help)
{
    declare(page, name, "histogram", help);
    uint64_t count = 0;
    for (int i = 0; i < N_LATENCY_BUCKETS; i++) {
        count += histogram->counts[i];
        buffer_printf(page->out, "%s_bucket{%s,le=\"%g\"} %" PRIu64 "\n", name, page->label,
                      bucket_bounds_s[i], count);
    }
    count += histogram->counts[N_LATENCY_BUCKETS];
    buffer_printf(page->out, "%s_bucket{%s,le=\"+Inf\"} %" PRIu64 "\n", name, page->label, count);
    buffer_printf(page->out, "%s_sum{%s} %.9f\n", name, page->label, histogram->sum_s);
    buffer_printf(page->out, "%s_count{%s} %" PRIu64 "\n", name, page->label, count);
}

static void write_engine(const struct page *page, const struct engine_stats *stats)
{
    write_gauge(page, "vllm:num_requests_waiting", stats->n_waiting, "Requests in the queue.");
    write_gauge(page, "vllm:num_requests_running", stats->n_running, "Requests in prefill or decode.");
    write_gauge(page, "vllm:kv_cache_usage_perc", (double)stats->n_used_pages / MAX(stats->n_pages, 1),
                "The share of the KV cache that requests hold, from 0 to 1.");
    declare(page, "vllm:cache_config_info", "gauge", "The KV cache's shape.");
    buffer_printf(page->out, "vllm:cache_config_info{%s,block_size=\"%d\",num_gpu_blocks=\"%d\"} 1\n",
                  page->label, PAGE_TOKENS, stats->n_pages);
    write_counter(page, "vllm:prompt_tokens_total", stats->n_prompt_tokens,
                  "Prompt tokens, cached ones included.");
    write_counter(page, "vllm:generation_tokens_total", stats->n_generated_tokens, "Generated tokens.");
    write_counter(page, "vllm:num_preemptions_total", stats->n_preemptions,
                  "Times a request gave up its pages.");
    write_counter(page, "vllm:prefix_cache_queries_total", stats->n_queried_tokens,
                  "Tokens looked for in the prefix cache.");
    write_counter(page, "vllm:prefix_cache_hits_total", stats->n_hit_tokens,
                  "Tokens found in the prefix cache.");
}

static void write_requests(const struct page *page, const struct metrics *metrics)
{
    declare(page, "vllm:request_success_total", "counter", "Requests that have ended, by reason.");
    for (enum outcome outcome = 0; outcome < N_OUTCOMES; outcome++)
        buffer_printf(page->out, "vllm:request_success_total{%s,finished_reason=\"%s\"} %" PRIu64 "\n",
                      page->label, outcome_name(outcome), metrics->n_outcomes[outcome]);

    static const enum http_status statuses[] = {
        HTTP_OK,
        HTTP_BAD_REQUEST,
        HTTP_UNAUTHORIZED,
        HTTP_NOT_FOUND,
        HTTP_METHOD_NOT_ALLOWED,
        HTTP_CONTENT_TOO_LARGE,
        HTTP_TOO_MANY_REQUESTS,
        HTTP_INTERNAL_ERROR,
        HTTP_UNAVAILABLE,
    };
    declare(page, "skimd:http_responses_total", "counter",
            "Responses by status, apart from probes and scrapes.");
    for (size_t i = 0; i < ARRAY_LEN(statuses); i++)
        buffer_printf(page->out, "skimd:http_responses_total{%s,status=\"%d\"} %" PRIu64 "\n", page->label,
                      statuses[i], metrics->n_responses[statuses[i]]);

    write_histogram(page, "vllm:request_queue_time_seconds", &metrics->latencies[LATENCY_QUEUE],
                    "From joining the queue to first leaving it.");
    write_histogram(page, "vllm:time_to_first_token_seconds", &metrics->latencies[LATENCY_FIRST_TOKEN],
                    "From the request's arrival to its first token.");
    write_histogram(page, "vllm:inter_token_latency_seconds", &metrics->latencies[LATENCY_BETWEEN_TOKENS],
                    "From one token to the next.");
    write_histogram(page, "vllm:e2e_request_latency_seconds", &metrics->latencies[LATENCY_REQUEST],
                    "From the request's arrival to its last token.");
}

void metrics_write(struct buffer *out, const struct metrics *metrics, const struct engine_stats *stats,
                   const char *model_name)
{
    struct buffer label = {0};
    write_label(&label, model_name);
    if (label.failed) {
        out->failed = true;
    } else {
        const struct page page = {out, label.data};
        write_engine(&page, stats);
        write_requests(&page, metrics);
    }
    buffer_free(&label);
}
