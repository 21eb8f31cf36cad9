#include "server/cli/flags.h"

#include "base/macros.h"
#include "server/cli/overrides.h"
#include "server/cli/speculative_config.h"
#include "server/cli/values.h"
#include "server/text/answer/markup.h"

#include <stddef.h>

#define AT(member) offsetof(struct options, member)

/* clang-format off */
enum { N_CHECK_FLAGS = 1 }; /* They come first, and `check` takes all of the rest too. */

static const struct flag flags[] = {
    {"gpu-memory", "GIB", parse_real, AT(gpu_memory_gib), .min = 1, .max = 1 << 20,
     .help = "Plan for an idle GPU with this much memory. Default: the device here, as it is now."},

    {"model", "MODEL", parse_string, AT(model),
     .help = "Another way to give MODEL."},
    {"config", "FILE", parse_string, AT(config),
     .help = "A YAML file of flags, as in vLLM. The command line wins over it, and it over the environment."},
    {"revision", "REVISION", parse_string, AT(revision),
     .help = "The branch, tag or commit of a hub name. Default: main."},
    {"download-dir", "FOLDER", parse_string, AT(download_dir),
     .help = "The Hugging Face cache. Default: $HF_HUB_CACHE, or ~/.cache/huggingface/hub."},
    {"hf-overrides", "JSON", overrides_parse_config, AT(config_overrides),
     .help = "Keys in place of those of config.json, such as rope_scaling for YaRN."},
    {"rope-scaling", "JSON", overrides_parse_config, AT(rope_scaling),
     .help = "Short for that key of --hf-overrides."},
    {"rope-theta", "NUMBER", parse_real, AT(rope_theta), .min = 2, .max = 1e15,
     .help = "Short for that key of --hf-overrides."},
    {"generation-config", "auto|vllm", parse_bool, AT(has_neutral_sampling),
     .help = "vllm leaves out the sampling defaults of generation_config.json."},
    {"override-generation-config", "JSON", overrides_parse_sampling, AT(sampling_overrides),
     .help = "Sampling defaults of your own, such as temperature and top_p."},
    {"tokenizer", "MODEL", parse_string, AT(tokenizer),
     .help = "The folder or hub name that has the tokenizer and the chat template. Default: MODEL."},
    {"tokenizer-revision", "REVISION", parse_string, AT(tokenizer_revision),
     .help = "Its branch, tag or commit."},
    {"served-model-name", "NAME...", add_model_name, AT(served), .parse_more = add_model_name,
     .help = "The names that requests may use; replies carry the first. Default: MODEL."},
    {"chat-template", "FILE|TEXT", parse_string, AT(chat_template),
     .help = "A Jinja template in place of the model's own."},
    {"default-chat-template-kwargs", "JSON", overrides_parse_variables, AT(template_variables),
     .help = "Template variables, such as enable_thinking, for the requests that do not set them."},
    {"tool-call-parser", CALL_PARSER_NAMES "|llama4_json|qwen3_xml", parse_word, AT(tool_call_parser),
     .help = "How the model writes tool calls. auto goes by the chat template."},
    {"enable-auto-tool-choice", NULL, parse_bool, AT(enable_auto_tool_choice),
     .help = "Has no effect, since tool calls are always on. For scripts written for vLLM."},
    {"reasoning-parser", REASONING_PARSER_NAMES, parse_word, AT(reasoning_parser),
     .help = "How the model marks its thinking. auto goes by the chat template."},
    {"load-format", "auto|dummy|safetensors", parse_bool, AT(model_options.dummy_weights),
     .help = "dummy makes random weights from config.json alone, for benchmarks."},

    {"host", "ADDRESS", parse_string, AT(host),
     .help = "Where to listen. 0.0.0.0 lets other machines in. Default: 127.0.0.1."},
    {"port", "N", parse_int32, AT(port), .max = 65535,
     .help = "0 takes any free port. Default: 8000."},
    {"api-key", "KEY...", parse_key, AT(api_keys), .parse_more = add_key,
     .help = "Require one of these bearer tokens, except on /health, /livez, /metrics and the page."},
    {"api-key-file", "FILE", parse_key_file, AT(api_keys),
     .help = "Read the key from a file, which keeps it out of the process list."},
    {"allowed-origins", "ORIGIN...", add_origins, AT(allowed_origins), .parse_more = add_origins,
     .help = "Web pages that may call the API (CORS), or * for all. A JSON list works too. Default: none."},
    {"sse-keep-alive", "SECONDS", parse_real, AT(sse_keep_alive_s), .max = 86400,
     .help = "Send a comment on a stream that has been silent this long. 0 is off. Default: 15."},
    {"enable-reset-prefix-cache", NULL, parse_bool, AT(enable_reset_prefix_cache),
     .help = "Serve POST /reset_prefix_cache, for benchmarks."},
    {"log-format", "text|json", parse_enum, AT(log_format),
     .help = "The form of the lines on stderr. Default: text."},

    {"device", "auto|cpu|cuda[:N]", parse_device, AT(device), .max = 1023,
     .help = "auto takes the first GPU if it is usable, and else the CPU."},
    {"cuda-kernels", "auto|sm80|sm90", parse_enum, AT(device.gpu.kernels),
     .help = "The GPU's kernel set: sm90 for Hopper, or sm80 for any card since Ampere."},
    {"quantization", QUANTIZATION_NAMES "|METHOD", parse_quantization, AT(quantization),
     .help = "auto is FP8 on a GPU, and the checkpoint's own type on the CPU. A checkpoint's METHOD, such as awq, means auto."},
    {"dtype", "auto|bfloat16|half|float16", parse_word, AT(dtype),
     .help = "bfloat16 turns --quantization auto into none. half and float16 are served as bfloat16."},
    {"kv-cache-dtype", "auto|fp8|bfloat16|fp8_e4m3", parse_kv_format, AT(model_options.kv_format),
     .help = "auto is bfloat16. Both fp8 names give e3m4: almost twice the tokens, slightly other answers."},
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
    {"speculative-config", "JSON|auto|none", speculative_config_parse, AT(speculative_config),
     .help = "Where guesses come from, as in vLLM. It changes speed only. auto: the model's draft head, or else a lookup."},

    {"max-model-len", "TOKENS|auto", parse_context, AT(limits.max_model_len), .min = 1, .max = INT32_MAX,
     .help = "The longest prompt and answer together. auto is the model's own, cut to fit the KV cache."},
    {"max-num-seqs", "N", parse_int32, AT(limits.max_num_seqs), .min = 1, .max = INT32_MAX,
     .help = "Requests that run at once. Default: 256 on a GPU, 128 up to 32 GB, 32 on the CPU."},
    {"max-num-batched-tokens", "TOKENS", parse_int32, AT(limits.max_num_batched_tokens), .min = 1, .max = INT32_MAX,
     .help = "Prompt tokens in one step. Default: 8192 on a GPU, 2048 up to 32 GB, 256 on the CPU."},
    {"max-queue", "N", parse_int32, AT(limits.max_queue), .max = 1 << 20,
     .help = "Requests that may wait; more get 429. Default: 1024."},
    {"max-request-memory", "GIB", parse_real, AT(max_request_memory_gib), .min = 0.001, .max = 1 << 20,
     .help = "Host memory for the prompts and unsent replies of all requests together. Default: 4."},
    {"kv-cache-tokens", "TOKENS", parse_int64, AT(limits.kv_cache_tokens), .min = 1, .max = 0x1p36,
     .help = "The KV cache's size. Default: on a GPU what the next flag leaves, on the CPU up to 2 GiB."},
    {"gpu-memory-utilization", "SHARE", parse_real, AT(limits.gpu_memory_utilization), .min = 0.01, .max = 1,
     .help = "The share of the GPU's memory that may be in use. Default: 0.9."},
    {"kv-offloading-size", "GIB", parse_real, AT(limits.kv_offloading_gib), .max = 1 << 20,
     .help = "Host memory for the cached prompts that the device evicts. Default: 0."},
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

const struct flag_list command_flags[] = {
    [COMMAND_SERVE] = {"serve", flags + N_CHECK_FLAGS, flags + ARRAY_LEN(flags)},
    [COMMAND_CHECK] = {"check", flags, flags + ARRAY_LEN(flags)},
    [COMMAND_HEALTH] = {"health", health_flags, health_flags + ARRAY_LEN(health_flags)},
    [COMMAND_BENCH_LINEAR] = {"bench-linear", bench_flags, bench_flags + ARRAY_LEN(bench_flags)},
};

void flags_offer(struct spelling *spelling, struct flag_list list)
{
    for (const struct flag *flag = list.first; flag < list.end; flag++)
        spelling_offer(spelling, flag->name);
}

static void print_flags(FILE *out, struct flag_list list)
{
    for (const struct flag *flag = list.first; flag < list.end; flag++)
        fprintf(out, "  --%s%s%s\n        %s\n", flag->name, flag->value ? " " : "",
                flag->value ? flag->value : "", flag->help);
}

void flags_print_help(FILE *out)
{
    fputs("Usage: skimd serve MODEL [flags]\n"
          "       skimd check MODEL [flags]\n"
          "       skimd health [flags]\n"
          "       skimd bench-linear [flags]\n"
          "       skimd --help | --version\n\n"
          "Serves MODEL, a Hugging Face folder or hub name, behind an OpenAI-compatible API.\n"
          "To try it on any CPU: skimd serve HuggingFaceTB/SmolLM2-135M-Instruct\n\n",
          out);
    print_flags(out, command_flags[COMMAND_SERVE]);
    fputs("\ncheck says whether MODEL can be served and what fits, without its weights. It takes the flags\n"
          "above, and:\n\n",
          out);
    print_flags(out, (struct flag_list){"check", flags, flags + N_CHECK_FLAGS});
    fputs("\nhealth exits with 0 if a running server is ready for requests, and otherwise with 1.\n\n", out);
    print_flags(out, command_flags[COMMAND_HEALTH]);
    fputs("\nbench-linear times normalised linear attention against softmax attention, and exits with 80\n"
          "unless it is the faster.\n\n",
          out);
    print_flags(out, command_flags[COMMAND_BENCH_LINEAR]);
    fputs("\nEach flag can also be set in the environment: --max-model-len as SKIMD_MAX_MODEL_LEN.\n"
          "Counts may end in k or m (powers of 1000), or K or M (powers of 1024).\n"
          "vLLM's other common flags are ignored where they only tune vLLM, and otherwise refused.\n",
          out);
}
