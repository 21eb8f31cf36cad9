#include "server/http/http.h"

#include "base/log.h"
#include "base/macros.h"
#include "server/http/job.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <time.h>

enum { CLIENT_CLOSED_REQUEST = 499 }; /* nginx's word for it, in the log only. */

struct http {
    struct http_options options;
    struct transport *transport;
    enum http_phase phase;
    struct jobs jobs;
    struct metrics metrics;
    struct api_model_card card;
    int n_open_requests;
};

/* Routes */

static const char models_prefix[] = "/v1/models/";

static bool refuse_unless_ready(const struct http *http, struct call *call)
{
    static const char *const reasons[] = {
        [HTTP_LOADING] = "the model is still loading",
        [HTTP_DRAINING] = "the server is shutting down",
        [HTTP_BROKEN] = "the engine has stopped working",
    };
    if (http->phase == HTTP_READY)
        return false;
    struct api_error err;
    api_error_format(&err, HTTP_UNAVAILABLE, NULL, NULL, "%s", reasons[http->phase]);
    call_refuse(call, &err);
    return true;
}

static void respond_ok(struct call *call)
{
    struct buffer body = {0};
    buffer_append_string(&body, "{\"status\":\"ok\"}");
    call_respond(call, "application/json", &body);
}

static void get_health(struct http *http, struct call *call)
{
    if (!refuse_unless_ready(http, call))
        respond_ok(call);
}

static void get_livez(struct http *http, struct call *call)
{
    if (http->phase == HTTP_BROKEN)
        refuse_unless_ready(http, call);
    else
        respond_ok(call);
}

static void get_metrics(struct http *http, struct call *call)
{
    const struct service *service = http->jobs.service;
    struct engine_stats stats = service ? engine_stats(service->engine) : (struct engine_stats){0};
    struct buffer body = {0};
    metrics_write(&body, &http->metrics, &stats, http->options.model_name);
    call_respond(call, "text/plain; version=0.0.4; charset=utf-8", &body);
}

static void get_models(struct http *http, struct call *call)
{
    struct buffer body = {0};
    api_write_models(&body, &http->jobs.service->model, &http->card);
    call_respond(call, "application/json", &body);
}

static void get_model(struct http *http, struct call *call)
{
    const struct api_model *model = &http->jobs.service->model;
    const char *name = call->path + strlen(models_prefix);
    if (api_model_has_name(model, name)) {
        struct buffer body = {0};
        api_write_model(&body, name, &http->card);
        call_respond(call, "application/json", &body);
    } else {
        struct api_error err;
        api_unknown_model(model, name, &err);
        call_refuse(call, &err);
    }
}

static const struct route {
    const char *path;                                  /* With a final slash, it matches all that is below. */
    void (*get)(struct http *http, struct call *call); /* Without it, the route is a POST of this kind: */
    enum api_kind kind;
    bool is_probe; /* Always answered, without a key and without a line in the log. */
} routes[] = {
    {"/v1/chat/completions", .kind = API_CHAT},
    {"/v1/completions", .kind = API_COMPLETION},
    {"/v1/packed", .kind = API_PACKED},
    {"/tokenize", .kind = API_TOKENIZE},
    {"/detokenize", .kind = API_DETOKENIZE},
    {"/v1/models", .get = get_models},
    {models_prefix, .get = get_model},
    {"/health", .get = get_health, .is_probe = true},
    {"/livez", .get = get_livez, .is_probe = true},
    {"/metrics", .get = get_metrics, .is_probe = true},
};

static const struct route *find_route(const char *path)
{
    for (const struct route *route = routes; route < routes + ARRAY_LEN(routes); route++) {
        size_t size_bytes = strlen(route->path);
        if (strncmp(path, route->path, size_bytes) == 0 && (!path[size_bytes] || path[size_bytes - 1] == '/'))
            return route;
    }
    return NULL;
}

static bool allows_method(const struct route *route, const char *method)
{
    return route->get ? strcmp(method, "GET") == 0 || strcmp(method, "HEAD") == 0
                      : strcmp(method, "POST") == 0;
}

/* The key */

/* The time taken depends on the length of the guess alone. */
static bool is_key(const char *guess, const char *key)
{
    size_t n_guess_bytes = strlen(guess), n_key_bytes = strlen(key);
    volatile unsigned char difference = n_guess_bytes != n_key_bytes;
    for (size_t i = 0; i < n_guess_bytes; i++)
        difference |= (unsigned char)(guess[i] ^ key[i % n_key_bytes]);
    return difference == 0;
}

static bool is_authorized(const struct http *http, const struct call *call)
{
    static const char scheme[] = "Bearer ";
    if (!http->options.api_key)
        return true;
    const char *value = call_header(call, "Authorization");
    if (!value || strncasecmp(value, scheme, strlen(scheme)) != 0)
        return false;
    value += strlen(scheme);
    return is_key(value + strspn(value, " "), http->options.api_key);
}

/* Calls */

static void on_head(void *context, struct call *call)
{
    const struct http *http = context;
    const struct route *route = find_route(call->path);
    struct api_error err;
    if (!(route && route->is_probe) && !is_authorized(http, call)) {
        api_error_format(&err, HTTP_UNAUTHORIZED, NULL, "invalid_api_key",
                         "the API key is missing or wrong; send the header `Authorization: Bearer KEY`");
        call_refuse(call, &err);
        call_add_header(call, "WWW-Authenticate", "Bearer");
    } else if (!route) {
        api_error_format(&err, HTTP_NOT_FOUND, NULL, NULL,
                         "there is no route %.200s; the OpenAI API is under /v1", call->path);
        call_refuse(call, &err);
    } else if (!allows_method(route, call->method)) {
        api_error_format(&err, HTTP_METHOD_NOT_ALLOWED, NULL, NULL, "%s takes %s", route->path,
                         route->get ? "GET" : "POST");
        call_refuse(call, &err);
        call_add_header(call, "Allow", route->get ? "GET, HEAD" : "POST");
    }
}

static void on_body(void *context, struct call *call)
{
    struct http *http = context;
    const struct route *route = find_route(call->path);
    if (!route->is_probe && refuse_unless_ready(http, call))
        return;
    if (route->get) {
        route->get(http, call);
    } else if ((call->user = job_start(&http->jobs, call, route->kind))) {
        http->n_open_requests++;
    } else {
        struct api_error err;
        (void)api_out_of_memory(&err);
        call_refuse(call, &err);
    }
}

static bool on_pull(void *context, struct call *call, struct buffer *out)
{
    (void)context;
    return job_pull(call->user, out);
}

static void log_call(const struct call *call, bool delivered)
{
    struct buffer details = {0};
    if (call->user)
        job_describe(call->user, &details);
    double duration_ms = (double)((int64_t)uv_hrtime() - call->started_ns) / 1e6;
    log_info("%.16s %.200s %u %.1f ms id=%s%s", call->method, call->path,
             delivered ? call->status : CLIENT_CLOSED_REQUEST, duration_ms, call->request_id,
             details.data ? details.data : "");
    buffer_free(&details);
}

static void on_end(void *context, struct call *call, bool delivered)
{
    struct http *http = context;
    const struct route *route = find_route(call->path);
    if (route && route->is_probe)
        return;
    http->metrics.n_responses[call->status]++;
    log_call(call, delivered);
    if (call->user) {
        job_end(call->user);
        http->n_open_requests--;
    }
}

/* The server */

int http_open(struct http **out, uv_loop_t *loop, const struct http_options *options, struct error *err)
{
    struct http *http = calloc(1, sizeof *http);
    if (!http)
        return error_set(err, ENOMEM, "out of memory");
    http->options = *options;
    http->jobs = (struct jobs){.loop = loop, .metrics = &http->metrics};
    const struct transport_handlers handlers = {on_head, on_body, on_pull, on_end, http};
    int rc = transport_open(&http->transport, loop, options->host, options->port, &handlers, err);
    if (rc < 0)
        free(http);
    else
        *out = http;
    return rc;
}

void http_close(struct http *http)
{
    transport_close(http->transport);
}

void http_free(struct http *http)
{
    free(http);
}

const char *http_url(const struct http *http)
{
    return transport_url(http->transport);
}

void http_set_service(struct http *http, const struct service *service)
{
    http->jobs.service = service;
    http->card = (struct api_model_card){
        .root = http->options.model,
        .created_s = time(NULL),
        .max_model_len = engine_limits(service->engine)->max_model_len,
        .dummy_weights = service->info->dummy_weights,
    };
}

void http_set_phase(struct http *http, enum http_phase phase)
{
    http->phase = phase;
}

void http_poll_engine(struct http *http)
{
    jobs_poll(&http->jobs);
}

int http_n_open_requests(const struct http *http)
{
    return http->n_open_requests;
}

void http_fail_requests(struct http *http, enum http_status status, const char *message)
{
    struct api_error err;
    api_error_format(&err, status, NULL, NULL, "%s", message);
    jobs_fail(&http->jobs, &err);
}
