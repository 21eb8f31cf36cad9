#include "server/options.h"

#include "base/macros.h"
#include "proto/json_write.h"
#include "server/spelling.h"
#include "server/text/answer/markup.h"

#include <ctype.h>
#include <errno.h>
#include <jansson.h>
#include <math.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

enum {
    DEFAULT_PORT = 8000,
    DEFAULT_MAX_QUEUE = 1024,
    DEFAULT_SHUTDOWN_TIMEOUT_S = 30,
    DEFAULT_SSE_KEEP_ALIVE_S = 15
};
enum { MAX_NAME_BYTES = 64 };

struct flag;

/* Checks `text` and stores it. The message need not name the flag. */
typedef int parser(const struct flag *flag, const char *text, void *field, struct error *err);

struct flag {
    const char *name;
    const char
        *value; /* What --help shows; for a choice, the words in the order of its enum. NULL for a switch. */
    parser *parse;
    size_t offset;
    const char *help;
    double min, max;
};

/* Values */

static int parse_string(const struct flag *flag, const char *text, void *field, struct error *err)
{
    (void)flag, (void)err;
    *(const char **)field = text;
    return 0;
}

/* As in vLLM, k and m are powers of 1000 and K and M of 1024. */
static int read_count(const struct flag *flag, const char *text, int64_t *out, struct error *err)
{
    char *end;
    double count = strtod(text, &end);
    const char *suffixes = "kKmM", *suffix = *end && !end[1] ? strchr(suffixes, *end) : NULL;
    if (suffix)
        count *= (const double[]){1e3, 0x1p10, 1e6, 0x1p20}[suffix - suffixes];
    if (!isdigit((unsigned char)*text) || (*end && !suffix) || fabs(count - round(count)) > 1e-6 ||
        count < flag->min || count > flag->max)
        return error_set(err, EINVAL, "expected a whole number from %.0f to %.0f, not '%s'", flag->min,
                         flag->max, text);
    *out = llround(count);
    return 0;
}

static int parse_int64(const struct flag *flag, const char *text, void *field, struct error *err)
{
    return read_count(flag, text, field, err);
}

static int parse_int32(const struct flag *flag, const char *text, void *field, struct error *err)
{
    int64_t count = 0;
    int rc = read_count(flag, text, &count, err);
    if (rc == 0)
        *(int32_t *)field = (int32_t)count;
    return rc;
}

static int parse_real(const struct flag *flag, const char *text, void *field, struct error *err)
{
    char *end;
    double real = strtod(text, &end);
    if (*end || !(real >= flag->min && real <= flag->max))
        return error_set(err, EINVAL, "expected a number from %g to %g, not '%s'", flag->min, flag->max,
                         text);
    *(double *)field = real;
    return 0;
}

/* The place of `text` among words that are joined by |, or -1. */
static int find_word(const char *words, const char *text)
{
    for (int index = 0;; index++) {
        size_t size_bytes = strcspn(words, "|");
        if (strlen(text) == size_bytes && strncasecmp(words, text, size_bytes) == 0)
            return index;
        if (!words[size_bytes])
            return -1;
        words += size_bytes + 1;
    }
}

static int parse_enum(const struct flag *flag, const char *text, void *field, struct error *err)
{
    int index = find_word(flag->value, text);
    if (index < 0)
        return error_set(err, EINVAL, "expected %s, not '%s'", flag->value, text);
    *(int *)field = index;
    return 0;
}

/* Keeps the word itself. */
static int parse_word(const struct flag *flag, const char *text, void *field, struct error *err)
{
    int index;
    return parse_enum(flag, text, &index, err) < 0 ? error_status(err) : parse_string(flag, text, field, err);
}

/* A switch, or a choice between two words. */
static int parse_bool(const struct flag *flag, const char *text, void *field, struct error *err)
{
    const char *words = flag->value ? flag->value : "0|1|false|true|no|yes|off|on";
    int index = find_word(words, text);
    if (index < 0)
        return error_set(err, EINVAL, "expected %s, not '%s'", words, text);
    *(bool *)field = index % 2;
    return 0;
}

static int parse_opposite(const struct flag *flag, const char *text, void *field, struct error *err)
{
    int rc = parse_bool(flag, text, field, err);
    *(bool *)field = !*(bool *)field;
    return rc;
}

static int parse_device(const struct flag *flag, const char *text, void *field, struct error *err)
{
    struct device_choice *choice = field;
    int kind = find_word("auto|cpu|cuda", text);
    int64_t index = 0;
    if (kind < 0 && (strncmp(text, "cuda:", 5) != 0 || read_count(flag, text + 5, &index, err) < 0))
        return error_set(err, EINVAL, "expected %s, not '%s'", flag->value, text);
    *choice = (struct device_choice){kind < 0 ? DEVICE_CHOICE_CUDA : kind, (int)index};
    return 0;
}

static int add_model_name(const struct flag *flag, const char *text, void *field, struct error *err)
{
    (void)flag;
    struct model_names *served = field;
    if (served->n_names == MAX_MODEL_NAMES)
        return error_set(err, EINVAL, "there may be %d names at most", MAX_MODEL_NAMES);
    if (!utf8_is_valid(text, strlen(text)))
        return error_set(err, EINVAL, "the name is not UTF-8");
    served->names[served->n_names++] = text;
    return 0;
}

/* Browsers send an origin without a path, so one that has even a slash would never match. */
static bool is_origin(const char *text)
{
    int end = 0;
    sscanf(text, "%*[a-z0-9+.-]://%*[][a-z0-9._:-]%n", &end);
    return strcmp(text, "*") == 0 || (end > 0 && !text[end]);
}

static int add_origin(char *origins, const char *text, size_t size_bytes, struct error *err)
{
    char *origin = origins + strlen(origins);
    if (size_bytes + 2 > (size_t)(origins + MAX_ORIGINS_BYTES - origin))
        return error_set(err, EINVAL, "the origins may take %d bytes at most", MAX_ORIGINS_BYTES);
    if (origin > origins)
        *origin++ = ' ';
    for (size_t i = 0; i < size_bytes; i++)
        origin[i] = (char)tolower((unsigned char)text[i]);
    origin[size_bytes] = '\0';
    if (!is_origin(origin))
        return error_set(err, EINVAL,
                         "expected * or an origin with no path, such as https://example.com, not '%s'",
                         origin);
    return 0;
}

/* A JSON list, as vLLM takes, or origins between commas or spaces. */
static int add_origins(const struct flag *flag, const char *text, void *field, struct error *err)
{
    (void)flag;
    int rc = 0;
    if (*text != '[') {
        for (text += strspn(text, ", "); rc == 0 && *text; text += strspn(text, ", ")) {
            size_t size_bytes = strcspn(text, ", ");
            rc = add_origin(field, text, size_bytes, err);
            text += size_bytes;
        }
        return rc;
    }
    json_t *list = json_loads(text, 0, NULL);
    bool all_strings = list;
    for (size_t i = 0; rc == 0 && all_strings && i < json_array_size(list); i++) {
        const json_t *item = json_array_get(list, i);
        if ((all_strings = json_is_string(item)))
            rc = add_origin(field, json_string_value(item), json_string_length(item), err);
    }
    json_decref(list);
    return all_strings ? rc : error_set(err, EINVAL, "expected a JSON list of strings, not '%s'", text);
}

static int parse_key(const struct flag *flag, const char *text, void *field, struct error *err)
{
    (void)flag;
    size_t size_bytes = 0;
    while (isgraph((unsigned char)text[size_bytes]))
        size_bytes++;
    if (text[size_bytes] || size_bytes == 0 || size_bytes > MAX_API_KEY_BYTES)
        return error_set(err, EINVAL, "a key must be 1 to %d ASCII characters, without spaces",
                         MAX_API_KEY_BYTES);
    memcpy(field, text, size_bytes + 1);
    return 0;
}

/* Editors put a byte order mark before the key, and a line's end after it. */
static int parse_key_file(const struct flag *flag, const char *path, void *field, struct error *err)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return error_set(err, errno, "cannot open %s: %m", path);
    char text[2 * MAX_API_KEY_BYTES];
    size_t size_bytes = fread(text, 1, sizeof text - 1, file);
    int code = ferror(file) ? errno : 0;
    fclose(file);
    if (code != 0)
        return error_set(err, code, "cannot read %s: %m", path);
    if (memchr(text, '\0', size_bytes))
        return error_set(err, EINVAL, "%s is not plain text; save it as UTF-8", path);
    while (size_bytes > 0 && isspace((unsigned char)text[size_bytes - 1]))
        size_bytes--;
    text[size_bytes] = '\0';
    return parse_key(flag, strncmp(text, "\xef\xbb\xbf", 3) == 0 ? text + 3 : text, field, err);
}

/* Flags */

#define AT(member) offsetof(struct options, member)

/* clang-format off */
static const struct flag flags[] = {
    {"model", "MODEL", parse_string, AT(model),
     .help = "Another way to give MODEL."},
    {"revision", "REVISION", parse_string, AT(revision),
     .help = "The branch, tag or commit of a hub name. Default: main."},
    {"served-model-name", "NAME...", add_model_name, AT(served),
     .help = "The names that requests may use; replies carry the first. Default: MODEL."},
    {"chat-template", "FILE|TEXT", parse_string, AT(chat_template),
     .help = "A Jinja template in place of the model's own."},
    {"tool-call-parser", CALL_PARSER_NAMES, parse_word, AT(tool_call_parser),
     .help = "How the model writes tool calls. auto goes by the chat template."},
    {"enable-auto-tool-choice", NULL, parse_bool, AT(enable_auto_tool_choice),
     .help = "Has no effect, since tool calls are always on. For scripts written for vLLM."},
    {"reasoning-parser", REASONING_PARSER_NAMES, parse_word, AT(reasoning_parser),
     .help = "How the model marks its thinking. auto goes by the chat template."},
    {"load-format", "auto|dummy", parse_bool, AT(model_options.dummy_weights),
     .help = "dummy makes random weights from config.json alone, for benchmarks."},

    {"host", "ADDRESS", parse_string, AT(host),
     .help = "Where to listen. Default: 127.0.0.1."},
    {"port", "N", parse_int32, AT(port), .max = 65535,
     .help = "0 takes any free port. Default: 8000."},
    {"api-key", "KEY", parse_key, AT(api_key),
     .help = "Require this bearer token, except on /health, /livez and /metrics."},
    {"api-key-file", "FILE", parse_key_file, AT(api_key),
     .help = "Read the key from a file, which keeps it out of the process list."},
    {"allowed-origins", "ORIGIN...", add_origins, AT(allowed_origins),
     .help = "Web pages that may call the API (CORS), or * for all. A JSON list works too. Default: none."},
    {"sse-keep-alive", "SECONDS", parse_real, AT(sse_keep_alive_s), .max = 86400,
     .help = "Send a comment on a stream that has been silent this long. 0 is off. Default: 15."},
    {"enable-reset-prefix-cache", NULL, parse_bool, AT(enable_reset_prefix_cache),
     .help = "Serve POST /reset_prefix_cache, for benchmarks."},
    {"log-format", "text|json", parse_enum, AT(log_format),
     .help = "The form of the lines on stderr. Default: text."},

    {"device", "auto|cpu|cuda[:N]", parse_device, AT(device), .max = 1023,
     .help = "auto takes the first GPU if it is usable, and else the CPU."},
    {"quantization", "auto|fp8|none", parse_enum, AT(model_options.quantization),
     .help = "auto is FP8 on a GPU, and the checkpoint's own type on the CPU."},
    {"attention-backend", "auto|dense|infllm-v2", parse_enum, AT(model_options.attention),
     .help = "auto is what the model was trained for. infllm-v2 also works on a dense model."},
    {"sparse-order", "auto|query|fsa", parse_enum, AT(model_options.sparse_order),
     .help = "The loop order of sparse attention. auto takes the faster."},
    {"sparse-topk", "BLOCKS", parse_int32, AT(model_options.sparse_topk), .min = 1, .max = INT32_MAX,
     .help = "Blocks that a token reads besides its window. Default: sparse_config's."},
    {"sparse-window", "TOKENS", parse_int32, AT(model_options.sparse_window), .min = 1, .max = INT32_MAX,
     .help = "Recent tokens that are always read. Default: sparse_config's."},
    {"dense-len", "TOKENS", parse_int32, AT(model_options.dense_len), .max = INT32_MAX,
     .help = "Keep attention dense until a sequence is this long. Default: 0."},

    {"max-model-len", "TOKENS", parse_int32, AT(limits.max_model_len), .min = 1, .max = INT32_MAX,
     .help = "The longest prompt and answer together. Default: the model's own."},
    {"max-num-seqs", "N", parse_int32, AT(limits.max_num_seqs), .min = 1, .max = INT32_MAX,
     .help = "Requests that run at once."},
    {"max-num-batched-tokens", "TOKENS", parse_int32, AT(limits.max_num_batched_tokens), .min = 1, .max = INT32_MAX,
     .help = "Prompt tokens in one step."},
    {"max-queue", "N", parse_int32, AT(limits.max_queue), .max = 1 << 20,
     .help = "Requests that may wait; more get 429. Default: 1024."},
    {"kv-cache-tokens", "TOKENS", parse_int64, AT(limits.kv_cache_tokens), .min = 1, .max = 0x1p36,
     .help = "The KV cache's size. Default on a GPU: what the next flag leaves."},
    {"gpu-memory-utilization", "SHARE", parse_real, AT(limits.gpu_memory_utilization), .min = 0.01, .max = 1,
     .help = "The share of the GPU's memory that may be in use."},
    {"enable-prefix-caching", NULL, parse_opposite, AT(limits.no_prefix_caching),
     .help = "Reuse the KV cache of prompts that begin alike. The default."},
    {"no-enable-prefix-caching", NULL, parse_bool, AT(limits.no_prefix_caching),
     .help = "Compute every prompt in full."},

    {"shutdown-timeout", "SECONDS", parse_real, AT(shutdown_timeout_s), .max = 86400,
     .help = "How long open requests may go on after SIGTERM. Default: 30."},
    {"stall-timeout", "SECONDS", parse_real, AT(stall_timeout_s), .min = 0.1, .max = 86400,
     .help = "A step this long means a stuck engine. Default: 60 on a GPU, 600 on the CPU."},
};

static const struct flag health_flags[] = {
    {"host", "ADDRESS", parse_string, AT(host),
     .help = "Where the server listens. Default: 127.0.0.1."},
    {"port", "N", parse_int32, AT(port), .min = 1, .max = 65535,
     .help = "Default: 8000."},
};

static const struct flag bench_flags[] = {
    {"tokens", "N", parse_int32, AT(bench_tokens), .min = 1, .max = 1 << 24,
     .help = "Default: 512."},
    {"head-dim", "N", parse_int32, AT(bench_head_dim), .min = 1, .max = MAX_NORMALISED_DIM,
     .help = "Default: 64."},
    {"device", "auto|cpu|cuda[:N]", parse_device, AT(device), .max = 1023,
     .help = "As above."},
};
/* clang-format on */

struct flag_list {
    const struct flag *first, *end;
};

static const struct {
    const char *name;
    struct flag_list flags;
} commands[] = {
    [COMMAND_SERVE] = {"serve", {flags, flags + ARRAY_LEN(flags)}},
    [COMMAND_HEALTH] = {"health", {health_flags, health_flags + ARRAY_LEN(health_flags)}},
    [COMMAND_BENCH_LINEAR] = {"bench-linear", {bench_flags, bench_flags + ARRAY_LEN(bench_flags)}},
};

static void print_flags(FILE *out, struct flag_list list)
{
    for (const struct flag *flag = list.first; flag < list.end; flag++)
        fprintf(out, "  --%s%s%s\n        %s\n", flag->name, flag->value ? " " : "",
                flag->value ? flag->value : "", flag->help);
}

void options_print_help(FILE *out)
{
    fputs("Usage: skimd serve MODEL [flags]\n"
          "       skimd health [flags]\n"
          "       skimd bench-linear [flags]\n"
          "       skimd --help | --version\n\n"
          "Serves MODEL, a Hugging Face folder or hub name, behind an OpenAI-compatible API.\n"
          "To try it on any CPU: skimd serve HuggingFaceTB/SmolLM2-135M-Instruct\n\n",
          out);
    print_flags(out, commands[COMMAND_SERVE].flags);
    fputs("\nhealth exits with 0 if a running server is ready for requests, and otherwise with 1.\n\n", out);
    print_flags(out, commands[COMMAND_HEALTH].flags);
    fputs("\nbench-linear times normalised linear attention against softmax attention, and exits with 80\n"
          "unless it is the faster.\n\n",
          out);
    print_flags(out, commands[COMMAND_BENCH_LINEAR].flags);
    fputs("\nEach flag can also be set in the environment: --max-model-len as SKIMD_MAX_MODEL_LEN.\n"
          "Counts may end in k or m (powers of 1000), or K or M (powers of 1024).\n",
          out);
}

/* Parsing */

struct parse {
    struct options *options;
    struct flag_list flags;
    bool given[sizeof(struct options)]; /* By the field's offset, since two flags may share a field. */
    struct error *err;
};

/* vLLM takes underscores for hyphens, so scripts have them. */
static const struct flag *find_flag(struct flag_list list, const char *name, size_t size_bytes)
{
    for (const struct flag *flag = list.first; flag < list.end; flag++) {
        size_t i = 0;
        while (i < size_bytes && flag->name[i] == (name[i] == '_' ? '-' : name[i]))
            i++;
        if (i == size_bytes && !flag->name[i])
            return flag;
    }
    return NULL;
}

static int refuse_flag(struct parse *parse, const char *word, int size_bytes)
{
    size_t n_dashes = strspn(word, "-");
    struct spelling spelling = {.word = word + n_dashes, .word_bytes = (size_t)size_bytes - n_dashes};
    if (memmem(word, (size_t)size_bytes, "parallel", strlen("parallel"))) /* One of vLLM's. */
        return error_set(parse->err, EINVAL,
                         "there is no flag %.*s; run one skimd for each GPU, behind a router", size_bytes,
                         word);
    for (const struct flag *flag = parse->flags.first; flag < parse->flags.end; flag++)
        spelling_offer(&spelling, flag->name);
    spelling_offer(&spelling, "help");
    spelling_offer(&spelling, "version");
    if (spelling.nearest)
        return error_set(parse->err, EINVAL, "there is no flag %.*s; did you mean --%s?", size_bytes, word,
                         spelling.nearest);
    return error_set(parse->err, EINVAL, "there is no flag %.*s; see skimd --help", size_bytes, word);
}

static int set(struct parse *parse, const struct flag *flag, const char *text)
{
    if (!text || !*text)
        return error_set(parse->err, EINVAL, "needs a value");
    return flag->parse(flag, text, (char *)parse->options + flag->offset, parse->err);
}

static bool is_value(const char *word)
{
    return word && strncmp(word, "--", 2) != 0;
}

/* Reads the flag that *words points at, and leaves it at the last word used. The list ends with NULL. */
static int read_flag(struct parse *parse, char *const **words)
{
    const char *word = **words, *equals = strchrnul(word, '=');
    const struct flag *flag =
        word[1] == '-' ? find_flag(parse->flags, word + 2, (size_t)(equals - word - 2)) : NULL;
    if (!flag)
        return refuse_flag(parse, word, (int)(equals - word));
    parse->given[flag->offset] = true;
    int rc = set(parse, flag,
                 *equals                 ? equals + 1
                 : !flag->value          ? "true"
                 : is_value((*words)[1]) ? *++*words
                                         : NULL);
    /* Until MODEL has been given, a further word is that and not another value. */
    while (rc == 0 && flag->value && strstr(flag->value, "...") && parse->options->model &&
           is_value((*words)[1]))
        rc = set(parse, flag, *++*words);
    return rc < 0 ? error_wrap(parse->err, "--%s", flag->name) : 0;
}

static int read_words(struct parse *parse, char *const *words)
{
    for (; *words; words++) {
        if (**words == '-') {
            if (read_flag(parse, &words) < 0)
                return error_status(parse->err);
        } else if (parse->options->command != COMMAND_SERVE) {
            return error_set(parse->err, EINVAL, "unexpected '%s'; see skimd --help", *words);
        } else if (parse->options->model) {
            return error_set(parse->err, EINVAL, "unexpected '%s': the model is already %s", *words,
                             parse->options->model);
        } else {
            parse->options->model = *words;
            parse->given[AT(model)] = true;
        }
    }
    return 0;
}

static int read_environment(struct parse *parse)
{
    for (const struct flag *flag = parse->flags.first; flag < parse->flags.end; flag++) {
        char name[MAX_NAME_BYTES];
        snprintf(name, sizeof name, "SKIMD_%s", flag->name);
        for (char *c = name; *c; c++)
            *c = *c == '-' ? '_' : (char)toupper((unsigned char)*c);
        const char *text = getenv(name);
        if (!text || !*text || parse->given[flag->offset])
            continue;
        /* Kubernetes sets SKIMD_PORT=tcp://... in every pod near a service named skimd. */
        if (flag->offset == AT(port) && strncmp(text, "tcp://", 6) == 0)
            continue;
        if (set(parse, flag, text) < 0)
            return error_wrap(parse->err, "%s", name);
    }
    return 0;
}

/* Returns an enum command, or an error. */
static int find_command(int argc, char *const *argv, struct error *err)
{
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "--help") == 0 || strcmp(argv[i], "-h") == 0 ||
            (i == 1 && strcmp(argv[i], "help") == 0))
            return COMMAND_HELP;
        if (strcmp(argv[i], "--version") == 0)
            return COMMAND_VERSION;
    }
    const char *word = argc > 1 ? argv[1] : "";
    struct spelling spelling = {.word = word, .word_bytes = strlen(word)};
    for (size_t i = 0; i < ARRAY_LEN(commands); i++) {
        if (strcmp(word, commands[i].name) == 0)
            return (int)i;
        spelling_offer(&spelling, commands[i].name);
    }
    if (spelling.nearest)
        return error_set(err, EINVAL, "there is no command %s; did you mean %s?", word, spelling.nearest);
    return error_set(err, EINVAL, "usage: skimd serve MODEL [flags]; see skimd --help");
}

int options_parse(struct options *out, int argc, char *const *argv, struct error *err)
{
    int command = find_command(argc, argv, err);
    if (command < 0)
        return command;
    *out = (struct options){
        .command = (enum command)command,
        .tool_call_parser = "auto",
        .reasoning_parser = "auto",
        .sse_keep_alive_s = DEFAULT_SSE_KEEP_ALIVE_S,
        .host = "127.0.0.1",
        .port = DEFAULT_PORT,
        .limits.max_queue = DEFAULT_MAX_QUEUE,
        .shutdown_timeout_s = DEFAULT_SHUTDOWN_TIMEOUT_S,
        .bench_tokens = 512,
        .bench_head_dim = 64,
    };
    if (out->command == COMMAND_HELP || out->command == COMMAND_VERSION)
        return 0;
    struct parse parse = {.options = out, .flags = commands[out->command].flags, .err = err};
    if (read_words(&parse, argv + 2) < 0 || read_environment(&parse) < 0)
        return error_status(err);
    if (out->command != COMMAND_SERVE)
        return 0;
    if (!out->model || !*out->model)
        return error_set(err, EINVAL,
                         "which model? Give a Hugging Face folder or hub name: skimd serve MODEL");
    if (out->served.n_names == 0 && add_model_name(NULL, out->model, &out->served, err) < 0)
        return error_set(err, EINVAL, "the model's path is not UTF-8; give it a --served-model-name");
    return 0;
}
