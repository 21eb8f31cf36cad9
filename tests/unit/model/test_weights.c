/* Storage formats, and checkpoints that do not fit their config. */
#include "tests/unit/model/folder.h"
#include "tests/unit/model/score.h"
#include "tests/unit/model/tiny.h"

static const struct model_options unquantised = {.quantization = QUANTIZATION_NONE};
static const struct model_options quantised = {.quantization = QUANTIZATION_FP8};

static const struct tiny_format formats[] = {
    {.type = DTYPE_F16},
    {.type = DTYPE_F32, .n_shards = 3},
    {.type = DTYPE_FP8, .scales = SCALES_PER_BLOCK, .scale_type = DTYPE_F32, .n_shards = 2},
    {.type = DTYPE_FP8, .scales = SCALES_PER_ROW, .scale_type = DTYPE_BF16, .unquantised = "lm_head"},
    {.type = DTYPE_FP8,
     .scales = SCALES_PER_TENSOR,
     .scale_type = DTYPE_F16,
     .extra = "model.layers.0.mlp.up_proj.input_scale"},
    {.type = DTYPE_FP8, .scales = SCALES_PER_ROW, .scale_type = DTYPE_F32, .unquantised = "k_proj"},
    {.type = DTYPE_FP8, .scales = SCALES_PER_BLOCK, .scale_type = DTYPE_BF16, .unquantised = "down_proj"},
};

static void check_formats(const char *config, const struct tiny_format *others, size_t n_others,
                          int32_t n_tokens)
{
    const struct sequence sequence = random_sequence(n_tokens, 203);
    tiny_write(config, (struct tiny_format){.type = DTYPE_BF16});
    const struct scores expected = score_folder(folder, test_device, unquantised, &sequence);
    for (size_t i = 0; i < n_others; i++) {
        tiny_write(config, others[i]);
        const struct scores exact = score_folder(folder, test_device, unquantised, &sequence);
        const struct scores narrow = score_folder(folder, test_device, quantised, &sequence);
        double exact_error = mean_error(&exact, &expected, 1, n_tokens);
        double narrow_error = mean_error(&narrow, &expected, 1, n_tokens);
        print_message("format %zu: mean error %.4f unquantised, %.4f in FP8\n", i, exact_error, narrow_error);
        assert_true(exact_error < 0.005);
        assert_true(narrow_error > 0.005 && narrow_error < 0.15);
    }
}

TEST(all_formats_agree)
{
    check_formats("'attention_bias': true", formats, ARRAY_LEN(formats), 70);
}

TEST(tensors_larger_than_a_staging_buffer)
{
    check_formats("'num_hidden_layers': 1, 'intermediate_size': 22000", &formats[2], 2, 12);
}

static void assert_described(struct model_options options, const char *description)
{
    struct model *model = load_model(folder, test_device, options);
    assert_string_equal(model_info(model)->description, description);
    model_free(model);
}

TEST(auto_quantises_on_a_gpu_only)
{
    bool gpu = test_device->kind != DEVICE_CPU;
    tiny_write("", (struct tiny_format){.type = DTYPE_BF16});
    assert_described((struct model_options){0}, gpu ? "Llama, 0.653M parameters, FP8, dense attention"
                                                    : "Llama, 0.653M parameters, bf16, dense attention");
    tiny_write("'quantization_config': {'quant_method': 'fp8'}", formats[6]);
    assert_described((struct model_options){0}, "Llama, 0.653M parameters, bf16, dense attention");
}

static void assert_load_refused(const char *text)
{
    struct model *model;
    struct error err;
    assert_refused(model_load(&model, folder, test_device, &unquantised, &err), &err, text);
}

TEST(a_checkpoint_must_fit_its_config)
{
    tiny_write("", (struct tiny_format){.omitted = "model.layers.1.mlp.up_proj.weight"});
    assert_load_refused("calls for tensor model.layers.1.mlp.up_proj.weight");
    tiny_write("", (struct tiny_format){.omitted = "lm_head.weight"});
    assert_load_refused("calls for tensor lm_head.weight");

    tiny_write("'attention_bias': true", (struct tiny_format){0});
    folder_write_config("");
    assert_load_refused("model.safetensors: tensor model.layers.0.self_attn.k_proj.bias has no place");
    folder_write_config("'attention_bias': true, 'vocab_size': 204");
    assert_load_refused("model.safetensors: tensor model.embed_tokens.weight is 203 x 192, but config.json "
                        "calls for 204 x 192");
    folder_write_config("'attention_bias': true, 'tie_word_embeddings': true");
    assert_described(unquantised, "Llama, 0.615M parameters, bf16, dense attention");
}

TEST(fp8_needs_its_scales)
{
    struct tiny_format format = formats[2];
    format.omitted = "model.layers.0.mlp.down_proj.weight_scale_inv";
    tiny_write("", format);
    assert_load_refused("down_proj.weight is FP8, but has no weight_scale");
    tiny_write("", (struct tiny_format){.extra = "model.layers.0.mlp.up_proj.weight_scale"});
    assert_load_refused("up_proj.weight_scale has no place");
    tiny_write("",
               (struct tiny_format){.type = DTYPE_FP8, .scales = SCALES_PER_ROW, .scale_type = DTYPE_FP8});
    assert_load_refused("weight_scale must not be FP8");
}

TEST(a_reader_that_fails_stops_the_load)
{
    tiny_write("", (struct tiny_format){0});
    struct checkpoint checkpoint;
    struct error err;
    assert_int_equal(checkpoint_open(&checkpoint, folder, &err), 0);
    long offset = checkpoint_take(&checkpoint, "model.layers.1.input_layernorm.weight")->offset;
    checkpoint_close(&checkpoint);

    FILE *file = fopen(folder_path("model.safetensors"), "r+b");
    assert_int_equal(fseek(file, offset, SEEK_SET), 0);
    assert_int_equal(fwrite("\xff\x7f", 2, 1, file), 1);
    assert_int_equal(fclose(file), 0);
    assert_load_refused("model.layers.1.input_layernorm.weight holds NaN");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(all_formats_agree),
        cmocka_unit_test(tensors_larger_than_a_staging_buffer),
        cmocka_unit_test(auto_quantises_on_a_gpu_only),
        cmocka_unit_test(a_checkpoint_must_fit_its_config),
        cmocka_unit_test(fp8_needs_its_scales),
        cmocka_unit_test(a_reader_that_fails_stops_the_load),
    };
    return cmocka_run_group_tests(tests, device_setup, device_teardown);
}
