/* EAGLE-3, and a checkpoint's own draft head (MTP), which is the same idea. The row at position t joins the model's
 * feature at t with the embedding of token t + 1, and guesses token t + 2. Its own output is the feature for the
 * next guess. Once the model has run those positions, their rows are cached again from its true features.
 *
 *   MTP:      feature = the model's output after its last norm;  the layer's input = fc [embedding, feature]
 *   EAGLE-3:  feature = fc [taps];  the first layer's attention reads [embedding, feature], and adds to the feature
 *
 * Both halves of a joined row are normalised. */
#include "server/model/drafts/taps.h"

struct eagle {
    struct draft draft;
    struct norm hidden_norm;
    bool feeds_back_normed; /* The next feature is the body's output after its last norm. */

    struct {
        struct norm embedding_norm;
        struct projection fc;
    } mtp;
    struct {
        struct taps taps;
        bool adds_to_normed; /* The residual stream starts as the normalised feature. */
    } eagle3;
};

struct buffers {
    float *embedded;
    struct activations features, joined, layer_input;
    struct activations latest; /* By slot: the feature for its next guess. */
};

static int32_t width_of(const struct draft *draft)
{
    return draft->body.config.architecture.hidden_size;
}

/* Both */

static struct buffers lay_out(struct arena *arena, const struct draft *draft,
                              const struct model_limits *limits)
{
    const int32_t n_rows = max_pass_rows(limits), width = width_of(draft);
    struct buffers buffers = {0};
    if (draft->method == &eagle3_method) {
        taps_take_buffers(arena, &((const struct eagle *)draft)->eagle3.taps, limits);
        buffers.layer_input = take_gemm_input(arena, n_rows, 2 * width);
    }
    buffers.embedded = arena_take(arena, sizeof(float) * n_rows * width);
    buffers.features = take_rows(arena, n_rows, width, DTYPE_BF16);
    buffers.joined = take_gemm_input(arena, n_rows, 2 * width);
    buffers.latest = take_rows(arena, limits->n_slots, width, DTYPE_BF16);
    return buffers;
}

static size_t memory_bytes(const struct draft *draft, const struct model_limits *limits)
{
    struct arena arena = {0};
    lay_out(&arena, draft, limits);
    return arena.used_bytes;
}

static struct buffers buffers_of(const struct draft *draft)
{
    return lay_out(&(struct arena){.memory = draft->memory}, draft, &draft->body.limits);
}

/* Makes the first layer's input from the features, which are in the residual stream. */
static void join(const struct eagle *eagle, struct pass *pass)
{
    const struct draft *draft = &eagle->draft;
    const struct buffers buffers = buffers_of(draft);
    const struct architecture *body = &draft->body.config.architecture;
    const struct activations residual = draft_residual(draft),
                             normed = from_column(buffers.joined, body->hidden_size);
    const bool is_mtp = draft->method == &mtp_method;

    struct pass embedding = *pass;
    embedding.input.residual = buffers.embedded;
    body->embedding->backend->run(body->embedding, &embedding);
    draft_normalise(pass, buffers.joined, buffers.embedded,
                    is_mtp ? &eagle->mtp.embedding_norm : &body->layers[0].mixer.norm, body->hidden_size);
    draft_normalise(pass, normed, residual.data, &eagle->hidden_norm, body->hidden_size);
    if (is_mtp) {
        project(pass, &eagle->mtp.fc, GEMM_PLAIN, buffers.joined, pass->out);
        draft_copy_rows(pass, residual, NULL, pass->out, NULL, body->hidden_size);
        return;
    }
    if (eagle->eagle3.adds_to_normed)
        draft_copy_rows(pass, residual, NULL, normed, NULL, body->hidden_size);
    pass->given_input = buffers.joined;
    pass->input.out = buffers.layer_input;
}

static void absorb(const struct draft *draft, const struct draft_rows *rows)
{
    const struct eagle *eagle = (const struct eagle *)draft;
    const struct buffers buffers = buffers_of(draft);
    struct pass pass = draft_start_pass(draft, rows);
    if (draft->method == &mtp_method)
        model_final_norm(draft->target, rows->batch->n_rows, buffers.features);
    else
        taps_project(&eagle->eagle3.taps, &pass, buffers.features);
    draft_copy_rows(&pass, buffers.latest, rows->links, buffers.features, NULL, width_of(draft));
    draft_copy_rows(&pass, draft_residual(draft), NULL, buffers.features, NULL, width_of(draft));
    join(eagle, &pass);
    draft_run_layers(draft, &pass, true);
}

/* A step's first guess runs the last absorbed row again, so that all guesses are one graph. */
static struct activations predict(const struct draft *draft, const struct draft_rows *rows)
{
    const struct eagle *eagle = (const struct eagle *)draft;
    const struct buffers buffers = buffers_of(draft);
    const int32_t n_rows = rows->batch->n_rows;
    struct pass pass = draft_start_pass(draft, rows);
    draft_copy_rows(&pass, draft_residual(draft), NULL, buffers.latest, rows->links, width_of(draft));
    join(eagle, &pass);
    draft_run_layers(draft, &pass, false);
    const struct activations logits = model_logits(&draft->body, ROWS_DECODE, NULL, n_rows);
    struct activations feature = draft_residual(draft);
    if (eagle->feeds_back_normed) { /* The head's own input may be FP8. */
        draft_normalise(&pass, buffers.features, feature.data, &draft->body.config.architecture.head.norm,
                        width_of(draft));
        feature = buffers.features;
    }
    draft_copy_rows(&pass, buffers.latest, rows->links, feature, NULL, width_of(draft));
    return draft_gather_logits(draft, logits, NULL, (struct activations){0}, n_rows);
}

/* MTP */

static void read_mtp(struct draft *draft, const struct fields *config, const struct model_options *options)
{
    struct eagle *eagle = (struct eagle *)draft;
    struct architecture *body = &draft->body.config.architecture;
    model_config_parse(&draft->body.config, config, options, MODEL_DRAFT_HEAD);
    if (config->err->code)
        return;
    embedding_borrow(body->embedding, draft->target->config.architecture.embedding);
    draft->body.config.tensor_scope = "mtp.";
    body->layers_module = "mtp.layers";
    body->head.norm.module = "mtp.norm";
    eagle->hidden_norm = eagle->mtp.embedding_norm = body->head.norm;
    eagle->hidden_norm.module = "mtp.pre_fc_norm_hidden";
    eagle->mtp.embedding_norm.module = "mtp.pre_fc_norm_embedding";
    eagle->feeds_back_normed = true;
    draft->form = (struct draft_form){.lag = 1, .n_embedded = body->vocab_size};
}

static void plan_mtp(struct draft *draft, struct weight_plan *plan)
{
    struct eagle *eagle = (struct eagle *)draft;
    plan_norm(plan, &eagle->hidden_norm, width_of(draft));
    plan_norm(plan, &eagle->mtp.embedding_norm, width_of(draft));
    plan_matrix(plan, &eagle->mtp.fc, 2 * width_of(draft), PRECISION_WIDE);
    plan_rows(plan, (struct stored_rows){"mtp.fc", .n_rows = width_of(draft)});
}

const struct draft_method mtp_method = {"mtp",    sizeof(struct eagle), NULL,   read_mtp,
                                        plan_mtp, memory_bytes,         absorb, .predict = predict};

/* EAGLE-3 */

/* The original format is a Llama's config with one more key. */
static bool claims_eagle3(const struct fields *config)
{
    const char *type = field_string(config, "speculators_model_type", NULL);
    const char *architecture = json_string_value(json_array_get(field_array(config, "architectures"), 0));
    return type ? is_string(type, "eagle3")
                : (architecture && strstr(architecture, "Eagle3")) ||
                      (field_value(config, "draft_vocab_size") && !field_value(config, "block_size"));
}

static void read_taps(struct taps *taps, const struct draft *draft, const struct fields *config,
                      const struct decoder *decoder)
{
    static const char key[] = "eagle_aux_hidden_state_layer_ids";
    const struct fields inner = field_object(config, "eagle_config");
    const int32_t n_layers = draft->target->config.architecture.n_layers;
    if (!taps_read(taps, draft, config, key, 0) && !taps_read(taps, draft, &inner, key, 0)) {
        *taps = (struct taps){.layers = {2, n_layers / 2, n_layers - 3}, .n_taps = 3};
        if (n_layers < 3)
            fields_fail(config, "%s is missing, and the model has too few layers for the usual ones", key);
    }
    if (field_bool(config, "fc_norm", false))
        taps->each_norm = decoder->norm;
    if (field_bool(config, "norm_before_fc", false))
        taps->whole_norm = decoder_norm(decoder, "input_norm");
    if (taps->whole_norm.module && taps->n_taps * decoder->hidden_size > MAX_NORM_WIDTH)
        fields_fail(config, "norm_before_fc is supported up to a width of %d", MAX_NORM_WIDTH);
}

static void read_eagle3(struct draft *draft, const struct fields *config, const struct model_options *options)
{
    struct eagle *eagle = (struct eagle *)draft;
    const struct fields layers = tapped_layer_config(config);
    const bool is_qwen3 = is_string(field_string(&layers, "model_type", "llama"), "qwen3");
    struct decoder decoder = tapped_decoder_read(draft, config, &layers, options, is_qwen3);
    for (int32_t i = 0; i < decoder.n_layers; i++) {
        decoder.attention.input_size = i == 0 ? 2 * decoder.hidden_size : 0;
        draft->body.config.architecture.layers[i] = decoder_plain_layer(&decoder, i, false);
    }
    tapped_decoder_finish(draft, &decoder);
    read_taps(&eagle->eagle3.taps, draft, config, &decoder);
    eagle->hidden_norm = decoder_norm(&decoder, "layers.0.hidden_norm");
    eagle->eagle3.adds_to_normed = field_bool(config, "norm_before_residual", false);
    eagle->feeds_back_normed = field_bool(config, "norm_output", false);
    draft->form.lag = 1;
}

static void plan_eagle3(struct draft *draft, struct weight_plan *plan)
{
    struct eagle *eagle = (struct eagle *)draft;
    plan_norm(plan, &eagle->hidden_norm, width_of(draft));
    taps_plan_weights(&eagle->eagle3.taps, draft, plan);
}

const struct draft_method eagle3_method = {"eagle3",    sizeof(struct eagle), claims_eagle3,
                                           read_eagle3, plan_eagle3,          memory_bytes,
                                           absorb,      .predict = predict};
