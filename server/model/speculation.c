/* What a model can do about speculation, and the defaults that follow from its layers. */
#include "base/log.h"
#include "server/model/drafts/draft.h"

enum {
    USUAL_GUESSES_WITH_STATE = 7, /* Each takes memory in every slot. */
    USUAL_MIN_LOOKUP_TOKENS = 2,
    USUAL_MAX_LOOKUP_TOKENS = 16,
};

static struct lookup_range resolve_lookup(struct lookup_range range)
{
    if (range.max_tokens == 0)
        range.max_tokens = MAX(range.min_tokens, USUAL_MAX_LOOKUP_TOKENS);
    if (range.min_tokens == 0)
        range.min_tokens = MIN(range.max_tokens, USUAL_MIN_LOOKUP_TOKENS);
    return range;
}

static void add_guess_planes(struct architecture *architecture, int32_t max_guesses)
{
    for (int32_t i = 0; i < architecture->n_layers; i++) {
        struct layer_cache *cache = &architecture->layers[i].mixer.body->cache;
        if (cache->kind != CACHE_STATE || cache->rewinds)
            continue;
        cache->max_guesses = max_guesses;
        cache->planes[cache->n_planes++].size_bytes = cache->guess_size_bytes * (size_t)max_guesses;
    }
}

static bool has_layer_with_state(const struct architecture *architecture, bool that_lacks_runs)
{
    for (int32_t i = 0; i < architecture->n_layers; i++) {
        const struct layer_cache *cache = &architecture->layers[i].mixer.body->cache;
        if (cache->kind == CACHE_STATE &&
            (!that_lacks_runs || (cache->guess_size_bytes == 0 && !cache->rewinds)))
            return true;
    }
    return false;
}

static int read_draft(struct model *model, const char *folder, const struct model_options *options,
                      struct error *err)
{
    if (draft_read(&model->draft, model, folder, options, &model->config.info.speculation.method, err) < 0)
        return error_status(err);
    if (model->config.architecture.n_layers + model->draft->body.config.architecture.n_layers > MAX_LAYERS)
        return error_set(err, ENOTSUP, "the model and its draft have more than %d layers", MAX_LAYERS);
    return 0;
}

int model_start_speculation(struct model *model, const char *folder, const struct model_options *options,
                            struct error *err)
{
    struct model_info *info = &model->config.info;
    const enum speculation_method method = options->speculation.method;
    info->takes_runs = !has_layer_with_state(&model->config.architecture, true);
    info->speculation.method = method;
    if (method == SPECULATE_NONE)
        return 0;
    if (method == SPECULATE_AUTO && !options->draft_folder) {
        info->speculation.method = info->takes_runs ? SPECULATE_LOOKUP : SPECULATE_NONE;
        return 0;
    }
    if (!info->takes_runs)
        return error_set(err, ENOTSUP, "%s cannot speculate; leave out --speculative-config",
                         model->config.family);
    return method == SPECULATE_LOOKUP ? 0 : read_draft(model, folder, options, err);
}

/* A head that nobody asked for must not keep the model from being served. */
static void try_draft_head(struct model *model, const char *folder, struct model_options options)
{
    struct error err;
    options.speculation.method = SPECULATE_MTP;
    if (read_draft(model, folder, &options, &err) == 0 &&
        draft_load(model->draft, options.quantization, &err) == 0)
        return;
    log_warning("the draft head is not used: %s", err.message);
    draft_free(model->draft);
    model->draft = NULL;
    model->config.info.speculation.method = SPECULATE_LOOKUP;
}

int model_finish_speculation(struct model *model, const char *folder, const struct model_options *options,
                             struct error *err)
{
    struct architecture *architecture = &model->config.architecture;
    struct model_info *info = &model->config.info;
    const struct speculation *wanted = &options->speculation;
    if (info->speculation.method == SPECULATE_NONE)
        return 0;
    if (model->draft && draft_load(model->draft, options->quantization, err) < 0)
        return error_status(err);
    if (!model->draft && wanted->method == SPECULATE_AUTO && model->weights.has_draft_head &&
        model->config.may_have_draft_head)
        try_draft_head(model, folder, *options);

    const int32_t usual = has_layer_with_state(architecture, false) ? USUAL_GUESSES_WITH_STATE : MAX_GUESSES;
    info->speculation.max_guesses = wanted->max_guesses ? wanted->max_guesses : usual;
    info->speculation.lookup = resolve_lookup(wanted->lookup);
    if (model->draft) {
        info->speculation.max_guesses = MIN(info->speculation.max_guesses, model->draft->max_guesses);
        info->draft_form = model->draft->form;
        info->draft_name = model->draft->method->name;
    }
    add_guess_planes(architecture, info->speculation.max_guesses);
    return 0;
}
