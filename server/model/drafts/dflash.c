/* DFlash, which makes all its guesses in one pass, and DSpark, which then corrects each by the token before it.
 *
 * Every layer's past is the keys and values of the model's features, hidden_norm(fc [taps]). A block of the last token
 * and some masks sees that past and all of itself. Its own keys are written over when the model reaches their positions. */
#include "server/model/drafts/taps.h"

struct dflash {
    struct draft draft;
    struct taps taps;
    struct norm hidden_norm;
    bool has_causal_windows; /* In a layer with a window, a row does not see the later rows of its block. */

    /* DSpark's bias on the logits: `out` times the row of `in` for the token before. */
    struct markov_head {
        int32_t rank; /* 0 for none. */
        struct projection in, out;
    } markov;
};

struct buffers {
    struct activations features;
    struct activations embedded, rounded, input, bias; /* The Markov head's, or all zero. */
};

/* Reading */

static bool is_architecture(const struct fields *config, const char *part)
{
    const char *architecture = json_string_value(json_array_get(field_array(config, "architectures"), 0));
    return architecture && strstr(architecture, part);
}

static bool claims_dflash(const struct fields *config)
{
    return is_architecture(config, "DFlash") || field_value(config, "dflash_config");
}

static bool claims_dspark(const struct fields *config)
{
    return is_architecture(config, "DSpark");
}

/* The first DFlash drafts keep some keys in dflash_config. */
static void read_block(struct dflash *dflash, const struct fields *config, bool guesses_from_anchor)
{
    struct draft *draft = &dflash->draft;
    const struct fields inner = field_object(config, "dflash_config");
    const struct fields *has_size = field_value(&inner, "block_size") ? &inner : config;
    const struct fields *has_mask = field_value(&inner, "mask_token_id") ? &inner : config;
    draft->form.block_rows = field_int(has_size, "block_size", 2, PAGE_TOKENS / 2, FIELD_REQUIRED);
    draft->form.mask_token =
        field_int(has_mask, "mask_token_id", 0, draft->form.n_embedded - 1, FIELD_REQUIRED);
    draft->form.first_guess_row = !field_bool(config, "sample_from_anchor", guesses_from_anchor);
    draft->max_guesses = MIN(draft->form.block_rows - draft->form.first_guess_row, MAX_GUESSES);

    /* A target layer's output is what enters the next. */
    if (!taps_read(&dflash->taps, draft, config, "aux_hidden_state_layer_ids", 0) &&
        !taps_read(&dflash->taps, draft, &inner, "target_layer_ids", 1) &&
        !taps_read(&dflash->taps, draft, config, "target_layer_ids", 1))
        fields_fail(config, "target_layer_ids is missing");
}

static void read_dflash(struct draft *draft, const struct fields *config, const struct model_options *options)
{
    struct dflash *dflash = (struct dflash *)draft;
    const struct fields layers = tapped_layer_config(config);
    const bool is_speculators = layers.object != config->object, is_dspark = claims_dspark(config);
    if (is_architecture(config, "DFlash2"))
        fields_fail(config, "DFlash 2 is not supported");
    if (is_architecture(config, "Gemma") || is_architecture(config, "Ministral"))
        fields_fail(config, "only drafts with Qwen3's layers are supported");

    struct decoder decoder = tapped_decoder_read(draft, config, &layers, options, true);
    decoder.embedding.has_own_head = is_dspark && options->dummy_weights;
    for (int32_t i = 0; i < decoder.n_layers; i++) {
        struct sublayer *mixer =
            decoder_attention(&decoder, &decoder.attention, decoder_window(&decoder, i, false));
        draft->body.config.architecture.layers[i] = decoder_layer(&decoder, mixer, decoder_mlp(&decoder));
    }
    tapped_decoder_finish(draft, &decoder);
    read_block(dflash, config, is_dspark);
    dflash->hidden_norm = decoder_norm(&decoder, "hidden_norm");
    dflash->has_causal_windows = !field_bool(config, "sliding_window_non_causal", !is_speculators);

    dflash->markov.rank = field_int(config, "markov_rank", 0, MAX_NORM_WIDTH, 0);
    const char *type = field_string(config, "markov_head_type", "vanilla");
    if (dflash->markov.rank > 0 && !is_string(type, "vanilla"))
        fields_fail(config, "markov_head_type is \"%s\", but only vanilla is supported", type);
    if (dflash->markov.rank % 8 != 0)
        fields_fail(config, "markov_rank must be a multiple of 8");
}

static void plan_weights(struct draft *draft, struct weight_plan *plan)
{
    struct dflash *dflash = (struct dflash *)draft;
    const struct architecture *body = &draft->body.config.architecture;
    struct markov_head *markov = &dflash->markov;
    plan_norm(plan, &dflash->hidden_norm, body->hidden_size);
    taps_plan_weights(&dflash->taps, draft, plan);
    if (markov->rank == 0)
        return;
    plan_matrix(plan, &markov->in, markov->rank, PRECISION_WIDE);
    plan_rows(plan, (struct stored_rows){"markov_head.markov_w1", .n_rows = draft->form.n_embedded});
    plan_matrix(plan, &markov->out, markov->rank, PRECISION_BY_FLAG);
    plan_rows(plan, (struct stored_rows){"markov_head.markov_w2", .n_rows = body->vocab_size});
}

/* Passes */

static struct buffers lay_out(struct arena *arena, const struct dflash *dflash,
                              const struct model_limits *limits)
{
    const struct architecture *body = &dflash->draft.body.config.architecture;
    const int32_t rank = dflash->markov.rank, n_seqs = limits->max_draft_seqs;
    taps_take_buffers(arena, &dflash->taps, limits);
    struct buffers buffers = {.features = take_gemm_input(arena, max_pass_rows(limits), body->hidden_size)};
    if (rank == 0)
        return buffers;
    buffers.embedded = (struct activations){
        .data = arena_take(arena, sizeof(float) * n_seqs * rank), .type = DTYPE_F32, .stride = rank};
    buffers.rounded = take_gemm_input(arena, n_seqs, rank);
    buffers.input = take_gemm_input(arena, n_seqs, rank);
    buffers.bias = take_rows(arena, n_seqs, body->vocab_size, DTYPE_F32);
    return buffers;
}

static size_t memory_bytes(const struct draft *draft, const struct model_limits *limits)
{
    struct arena arena = {0};
    lay_out(&arena, (const struct dflash *)draft, limits);
    return arena.used_bytes;
}

static struct buffers buffers_of(const struct draft *draft)
{
    return lay_out(&(struct arena){.memory = draft->memory}, (const struct dflash *)draft,
                   &draft->body.limits);
}

static void absorb(const struct draft *draft, const struct draft_rows *rows)
{
    const struct dflash *dflash = (const struct dflash *)draft;
    const struct architecture *body = &draft->body.config.architecture;
    struct pass pass = draft_start_pass(draft, rows);
    const struct activations features = buffers_of(draft).features;
    taps_project(&dflash->taps, &pass, pass.out);
    draft_copy_rows(&pass, draft_residual(draft), NULL, pass.out, NULL, body->hidden_size);
    draft_normalise(&pass, features, pass.input.residual, &dflash->hidden_norm, body->hidden_size);
    pass.appends_only = true;
    for (int32_t i = 0; i < body->n_layers; i++) {
        pass.given_input = features;
        model_run_layer(&draft->body, &pass, i, 0);
    }
}

/* Leaves the blocks' logits in the body's buffer. */
static void run_blocks(const struct draft *draft, const struct draft_rows *rows)
{
    const struct dflash *dflash = (const struct dflash *)draft;
    const struct architecture *body = &draft->body.config.architecture;
    struct pass pass = draft_start_pass(draft, rows);
    body->embedding->backend->run(body->embedding, &pass);
    for (int32_t i = 0; i < body->n_layers; i++) {
        const bool is_causal = dflash->has_causal_windows && body->layers[i].mixer.body->cache.window > 0;
        pass.last_seen = is_causal ? NULL : rows->links;
        model_run_layer(&draft->body, &pass, i, 0);
    }
    model_logits(&draft->body, ROWS_DECODE, NULL, rows->batch->n_rows);
}

static void run_markov_head(const struct markov_head *markov, struct pass *pass,
                            const struct buffers *buffers)
{
    const struct embed_params embed = {
        .residual = buffers->embedded.data,
        .table = markov->in.w,
        .tokens = pass->tokens,
        .n_rows = pass->batch.n_rows,
        .scale = 1,
    };
    pass->device->core->embed(pass->device, &embed);
    draft_copy_rows(pass, buffers->rounded, NULL, buffers->embedded, NULL, markov->rank);
    pass->given_input = buffers->rounded;
    pass->input.out = buffers->input;
    project(pass, &markov->out, GEMM_PLAIN, normalise_for(pass, &markov->out), buffers->bias);
}

static struct activations predict(const struct draft *draft, const struct draft_rows *rows)
{
    const struct markov_head *markov = &((const struct dflash *)draft)->markov;
    struct pass pass = draft_start_pass(draft, rows);
    const struct buffers buffers = buffers_of(draft);
    if (markov->rank > 0)
        run_markov_head(markov, &pass, &buffers);
    return draft_gather_logits(draft, draft->body.buffers.logits, rows->links, buffers.bias,
                               rows->batch->n_rows);
}

const struct draft_method dflash_method = {"dflash",     sizeof(struct dflash), claims_dflash, read_dflash,
                                           plan_weights, memory_bytes,          absorb,        run_blocks,
                                           predict};
const struct draft_method dspark_method = {"dspark",     sizeof(struct dflash), claims_dspark, read_dflash,
                                           plan_weights, memory_bytes,          absorb,        run_blocks,
                                           predict};
