#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/unit/model/folder.h"
#include "tests/unit/model/tiny.h"

#define MINICPM "'model_type': 'minicpm', 'scale_emb': 12, 'scale_depth': 1.4, 'dim_model_base': 256, "
#define MINICPM_8B                                                                                           \
    MINICPM                                                                                                  \
    "'hidden_size': 4096, 'num_hidden_layers': 32, 'num_attention_heads': 32, 'num_key_value_heads': 2"
#define LLAMA_NSA "'model_type': 'llama-nsa', 'block_size': 16, 'block_counts': 8, "
#define FLA_NSA "'model_type': 'nsa', 'head_dim': 64, "
#define SALA                                                                                                 \
    MINICPM "'model_type': 'minicpm_sala', 'num_attention_heads': 2, 'head_dim': 64, 'mixer_types': "        \
            "['minicpm4', 'lightning'], "
#define BDH "'model_type': 'bdh', 'n_layer': 2, 'n_embd': 6, 'n_head': 2, 'mlp_internal_dim_multiplier': 2, "
#define COMPRESSED(weights)                                                                                  \
    "'quantization_config': {'quant_method': 'compressed-tensors', 'config_groups': {'g': {'weights': "      \
    "{" weights "}}}}"

static struct model_config read_with(const char *changes, struct model_options options)
{
    folder_clear();
    folder_write_config(changes);
    return tiny_config(&options);
}

static struct model_config read_config(const char *changes)
{
    return read_with(changes, (struct model_options){0});
}

static void assert_folder_refused(struct model_options options, const char *text)
{
    struct model_config config;
    struct error err;
    assert_refused(model_config_read(&config, folder, &options, &err), &err, text);
}

TEST(families_differ_in_their_defaults)
{
    const struct model_config llama = read_config("'num_key_value_heads': null");
    assert_string_equal(llama.family, "Llama");
    assert_int_equal(llama.attention.n_kv_heads, 3);
    assert_int_equal(llama.attention.head_dim, 64);
    assert_int_equal(llama.info.max_len, 8192);
    assert_false(llama.tied_head || llama.qkv_bias || llama.o_bias || llama.qk_norm);
    assert_true(llama.embed_scale == 1 && llama.residual_scale == 1 && llama.logit_scale == 1);

    const struct model_config qwen2 =
        read_config("'architectures': ['Qwen2ForCausalLM'], 'model_type': null");
    assert_true(qwen2.qkv_bias && !qwen2.o_bias && !qwen2.qk_norm);

    const struct model_config qwen3 = read_config("'model_type': 'qwen3', 'attention_bias': true");
    assert_true(qwen3.qkv_bias && qwen3.o_bias && qwen3.qk_norm);
    assert_int_equal(qwen3.attention.head_dim, 128);

    const struct model_config minicpm = read_config(MINICPM_8B);
    assert_true(minicpm.tied_head);
    assert_float_equal(minicpm.embed_scale, 12, 0);
    assert_float_equal(minicpm.residual_scale, 0.2474874, 1e-7);
    assert_float_equal(minicpm.logit_scale, 0.0625, 0);
}

TEST(nsa_formats_differ_in_what_they_force_and_count)
{
    const struct nsa_shape learned =
        read_config("'nsa_config': {'kernel_size': 32, 'kernel_stride': 16, 'block_size': 64, 'topk': 6, "
                    "'init_blocks': 1, 'local_blocks': 2, 'window_size': 96}")
            .attention.nsa;
    assert_true(learned.learned && learned.window_tokens == 32 && learned.sliding_keys == 97);

    const struct nsa_shape llama =
        read_with(LLAMA_NSA "'window_size': 128", (struct model_options){.sparse_topk = 5}).attention.nsa;
    assert_true(llama.init_blocks == 0 && llama.local_blocks == 1 && llama.sliding_keys == 128 &&
                llama.topk == 5);
    assert_folder_refused((struct model_options){.attention = ATTENTION_DENSE}, "weights are for NSA");

    const struct model_config fla = read_config(FLA_NSA "'hidden_size': 2048, 'intermediate_size': null");
    assert_true(fla.attention.n_heads == 64 && fla.attention.n_kv_heads == 4 &&
                fla.intermediate_size == 5632);
    assert_true(fla.attention.nsa.init_blocks == 1 && fla.attention.nsa.local_blocks == 2);
    assert_true(fla.attention.nsa.window_stride == 64 && fla.attention.nsa.sliding_keys == 512);
}

TEST(harmless_settings_pass)
{
    static const char *const cases[] = {
        "'model_type': 'mistral', 'sliding_window': null",
        "'model_type': 'mistral', 'sliding_window': 8192",
        "'model_type': 'qwen2', 'sliding_window': 64, 'use_sliding_window': false",
        "'model_type': 'qwen2', 'sliding_window': 64, 'use_sliding_window': true, 'max_window_layers': 2",
        "'model_type': 'qwen3', 'sliding_window': 64, 'layer_types': ['full_attention', 'full_attention']",
        "'hidden_act': 'swish', 'num_experts': 0, 'partial_rotary_factor': 1.0, 'some_limit': 1e30",
        "'quantization_config': null, 'sparse_config': null",
    };
    for (size_t i = 0; i < ARRAY_LEN(cases); i++)
        assert_int_equal(read_config(cases[i]).attention.backend, BACKEND_DENSE);
    assert_true(read_config("'quantization_config': {'quant_method': 'fp8', 'weight_block_size': [128, 128]}")
                    .fp8_checkpoint);
    assert_true(
        read_config(COMPRESSED("'type': 'float', 'num_bits': 8, 'strategy': 'channel'")).fp8_checkpoint);
    assert_int_equal(
        read_config("'dual_chunk_attention_config': {'original_max_position_embeddings': 512}").info.max_len,
        512);
}

TEST(what_would_give_wrong_tokens_is_refused_by_name)
{
    static const char *const cases[][2] = {
        {"'architectures': ['Qwen3MoeForCausalLM']", "/config.json: Qwen3MoeForCausalLM is not supported"},
        {"'architectures': ['LlamaForSequenceClassification']", "LlamaForSequenceClassification is not"},
        {"'model_type': 'gemma2'", "gemma2 is not supported"},
        {"'model_type': null", "both missing"},
        {"'model_type': 'mistral'", "sliding_window is 4096"},
        {"'model_type': 'qwen2', 'sliding_window': 64, 'use_sliding_window': true, 'max_window_layers': 1",
         "sliding_window is 64"},
        {"'model_type': 'qwen3', 'layer_types': ['full_attention', 'sliding_attention']", "sliding_window"},
        {"'layer_types': ['linear_attention']", "linear_attention"},
        {"'hidden_act': 'gelu'", "gelu"},
        {"'mlp_bias': true", "mlp_bias"},
        {"'is_causal': false", "is_causal"},
        {"'nsa_config': {}", "nsa_config: kernel_size is missing"},
        {"'model_type': 'qwen3', 'nsa_config': {}", "only with LlamaForCausalLM"},
        {LLAMA_NSA "'window_size': 0", "window_size is 0"},
        {LLAMA_NSA "'window_size': 8, 'block_size': 48", "powers of two"},
        {LLAMA_NSA "'window_size': 8, 'block_counts': 129", "at most 128"},
        {FLA_NSA "'block_counts': 2", "top-k must cover"},
        {FLA_NSA "'window_size': null", "window_size is 0 or null"},
        {FLA_NSA "'attnres_block_size': 4", "attnres_block_size"},
        {"'model_type': 'nsa'", "head size is 32"},
        {MINICPM "'num_experts': 8", "mixtures of experts"},
        {MINICPM "'scale_emb': null", "scale_emb is missing"},
        {MINICPM "'mixer_types': []", "mixer_types is not supported"},
        {SALA "'mixer_types': ['minicpm4']", "all 2 layers"},
        {SALA "'mixer_types': ['minicpm4', 'mamba']", "mamba"},
        {SALA "'num_attention_heads': 3", "a power of two"},
        {SALA "'lightning_nkv': 1", "lightning_nkv"},
        {SALA "'lightning_scale': '1'", "lightning_scale"},
        {BDH "'n_layer': null", "n_layer is missing"},
        {BDH "'n_head': 4", "a multiple of 2 * n_head"},
        {BDH "'mlp_internal_dim_multiplier': 1e9", "mlp_internal_dim_multiplier"},
        {BDH "'rotary_embedding': 'yarn'", "rope, pope or alibi"},
        {"'head_dim': 96", "head size is 96"},
        {"'num_attention_heads': 17, 'head_dim': 64", "17 query heads share"},
        {"'num_key_value_heads': 2", "multiple of num_key_value_heads"},
        {"'quantization_config': {'quant_method': 'awq'}", "quantization_config: quant_method awq"},
        {"'quantization_config': {'bits': 4}", "quant_method (missing)"},
        {"'quantization_config': {'quant_method': 'fp8', 'fmt': 'e5m2'}", "e5m2"},
        {"'quantization_config': {'quant_method': 'fp8', 'weight_block_size': [64, 64]}",
         "weight_block_size"},
        {"'compression_config': {'quant_method': 'compressed-tensors', 'sparsity_config': {'format': "
         "'sparse-24-bitmask'}}",
         "sparse-24-bitmask"},
        {"'quantization_config': {'quant_method': 'compressed-tensors', 'transform_config': {'a': 1}}",
         "transform_config"},
        {COMPRESSED("'type': 'int', 'num_bits': 4"), "int4"},
        {COMPRESSED("'type': 'float', 'strategy': 'group'"), "\"group\""},
        {COMPRESSED("'type': 'float', 'symmetric': false"), "asymmetric"},
        {COMPRESSED("'type': 'float', 'strategy': 'block', 'block_structure': [1, 128]"), "block_structure"},
        {"'sparse_config': {'block_size': 32}", "sparse_config: block_size is 32, but only 64"},
        {"'sparse_config': {'kernel_size': 64}", "kernel_size"},
        {"'sparse_config': {'kernel_stride': 8}", "kernel_stride"},
        {"'sparse_config': {'window_size': 100}", "window_size is 100"},
        {"'sparse_config': {'topk': 2}", "topk is 2"},
    };
    folder_clear();
    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        folder_write_config(cases[i][0]);
        assert_folder_refused((struct model_options){0}, cases[i][1]);
    }
}

TEST(every_size_is_checked)
{
    static const char *const keys[] = {"hidden_size",         "intermediate_size",      "num_hidden_layers",
                                       "num_attention_heads", "num_key_value_heads",    "head_dim",
                                       "vocab_size",          "max_position_embeddings"};
    static const char *const values[] = {"0", "-8", "4294967360", "1e300", "64.5", "'64'", "[64]", "true"};
    folder_clear();
    for (size_t i = 0; i < ARRAY_LEN(keys) * ARRAY_LEN(values); i++) {
        char change[64];
        snprintf(change, sizeof change, "'%s': %s", keys[i / ARRAY_LEN(values)],
                 values[i % ARRAY_LEN(values)]);
        folder_write_config(change);
        assert_folder_refused((struct model_options){0}, keys[i / ARRAY_LEN(values)]);
    }
}

TEST(auto_is_sparse_for_models_trained_so)
{
    const struct attention_config heads = read_config(MINICPM_8B).attention;
    assert_int_equal(heads.backend, BACKEND_INFLLM_V2);
    const struct sparsity expected = {
        .init_blocks = 1, .local_blocks = 32, .n_chosen = 62, .first_sparse = 6144};
    assert_memory_equal(&heads.sparsity, &expected, sizeof expected);
    assert_int_equal(read_config(MINICPM "'num_hidden_layers': 24").attention.backend, BACKEND_DENSE);

    const struct attention_config own = read_config("'sparse_config': {'topk': 6, 'window_size': 128, "
                                                    "'init_blocks': 2, 'use_nope': true, 'dense_len': 8192}")
                                            .attention;
    assert_true(own.select_before_rope);
    assert_int_equal(own.sparsity.n_chosen, 3);
    assert_int_equal(own.sparsity.first_sparse, 512);
}

TEST(flags_override_the_config)
{
    struct model_options options = {.attention = ATTENTION_DENSE};
    assert_int_equal(read_with("'sparse_config': {'block_size': 32}", options).attention.backend,
                     BACKEND_DENSE);

    options = (struct model_options){.attention = ATTENTION_INFLLM_V2,
                                     .sparse_order = SPARSE_ORDER_FSA,
                                     .sparse_topk = 8,
                                     .sparse_window = 256};
    const struct attention_config heads = read_with("", options).attention;
    const struct sparsity expected = {
        .init_blocks = 1, .local_blocks = 4, .n_chosen = 6, .first_sparse = 768};
    assert_memory_equal(&heads.sparsity, &expected, sizeof expected);
    assert_int_equal(heads.order, SPARSE_ORDER_FSA);

    assert_int_equal(
        read_with(MINICPM_8B, (struct model_options){.dense_len = 100}).attention.sparsity.first_sparse,
        6144);
    assert_int_equal(
        read_with(MINICPM_8B, (struct model_options){.dense_len = 8192}).attention.sparsity.first_sparse,
        8191);
    assert_folder_refused((struct model_options){.sparse_topk = 515}, "--sparse-topk is 515");
    assert_folder_refused((struct model_options){.sparse_window = 65}, "--sparse-window is 65");
    assert_folder_refused((struct model_options){.dense_len = -1}, "--dense-len");
}

TEST(generation_config_adds_end_tokens_and_defaults)
{
    struct model_info info = read_config("'eos_token_id': 2").info;
    const struct sampling_defaults neutral = {.temperature = 1, .top_p = 1, .repetition_penalty = 1};
    assert_memory_equal(&info.sampling, &neutral, sizeof neutral);

    folder_write_text(
        "generation_config.json",
        "\xef\xbb\xbf{\"eos_token_id\": [7, 2, 203, -1], \"top_k\": 20,\r\n"
        "\"temperature\": 0.5, \"top_p\": 0.75, \"min_p\": 0.125, \"repetition_penalty\": 1.25}\r\n");
    info = tiny_config(&(struct model_options){0}).info;
    assert_int_equal(info.n_eos_tokens, 2);
    assert_true(info.eos_tokens[0] == 2 && info.eos_tokens[1] == 7);
    const struct sampling_defaults expected = {
        .temperature = 0.5f, .top_p = 0.75f, .min_p = 0.125f, .repetition_penalty = 1.25f, .top_k = 20};
    assert_memory_equal(&info.sampling, &expected, sizeof expected);

    folder_write_text("generation_config.json", "{\"top_p\": 95}");
    assert_folder_refused((struct model_options){0}, "/generation_config.json: top_p is 95");
    folder_write_text("generation_config.json", "{\"eos_token_id\": \"</s>\"}");
    assert_folder_refused((struct model_options){0}, "eos_token_id must be");
}

TEST(damaged_files_are_named)
{
    static const char *const cases[][2] = {
        {"", "/config.json: invalid JSON"},
        {"{\n\"a\": 1,\n}", "line 3"},
        {"[]", "must hold a JSON object"},
        {"\xff\xfe{", "UTF-16"},
        {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
    };
    const struct model_options defaults = {0};
    folder_clear();
    assert_folder_refused(defaults, " has no config.json");
    for (size_t i = 0; i < ARRAY_LEN(cases); i++) {
        folder_write_text("config.json", cases[i][0]);
        assert_folder_refused(defaults, cases[i][1]);
    }
    folder_write_text("config.json", "{}");
    assert_int_equal(truncate(folder_path("config.json"), 1 << 30), 0);
    assert_folder_refused(defaults, "over the limit");

    folder_clear();
    assert_int_equal(mkfifo(folder_path("config.json"), 0600), 0);
    assert_folder_refused(defaults, "not a regular file");

    folder_clear();
    folder_write_config("");
    assert_int_equal(symlink("gone", folder_path("generation_config.json")), 0);
    assert_folder_refused(defaults, "/generation_config.json: No such file");
}

TEST(published_minicpm_configs)
{
    const char *data = getenv("SKIMD_TEST_DATA");
    char path[512];
    snprintf(path, sizeof path, "%s/models/MiniCPM4-0.5B", data ? data : "");
    if (!data || access(path, R_OK) != 0) {
        print_message("skipped: $SKIMD_TEST_DATA has no models/MiniCPM4-0.5B\n");
        skip();
    }
    struct model_config config;
    struct error err;
    assert_int_equal(model_config_read(&config, path, &(struct model_options){0}, &err), 0);
    assert_true(config.tied_head && config.attention.backend == BACKEND_DENSE && config.rope.scale == 1);
    assert_float_equal(config.info.sampling.top_p, 0.8, 1e-7);

    snprintf(path, sizeof path, "%s/models/MiniCPM-SALA", data);
    assert_int_equal(model_config_read(&config, path, &(struct model_options){0}, &err), 0);
    assert_int_equal(attention_of(&config, 8)->backend, BACKEND_LINEAR);
    assert_int_equal(attention_of(&config, 8)->n_kv_heads, 32);
    assert_int_equal(attention_of(&config, 9)->backend, BACKEND_INFLLM_V2);
    assert_true(config.hybrid.softmax_without_rope && config.hybrid.linear_rope && !config.tied_head);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(families_differ_in_their_defaults),
        cmocka_unit_test(nsa_formats_differ_in_what_they_force_and_count),
        cmocka_unit_test(harmless_settings_pass),
        cmocka_unit_test(what_would_give_wrong_tokens_is_refused_by_name),
        cmocka_unit_test(every_size_is_checked),
        cmocka_unit_test(auto_is_sparse_for_models_trained_so),
        cmocka_unit_test(flags_override_the_config),
        cmocka_unit_test(generation_config_adds_end_tokens_and_defaults),
        cmocka_unit_test(damaged_files_are_named),
        cmocka_unit_test(published_minicpm_configs),
    };
    return cmocka_run_group_tests(tests, folder_setup, folder_teardown);
}
