#include "server/model/drafts/draft.h"

#include <errno.h>
#include <stdlib.h>

#include "backends/embedding.h"
#include "server/model/checkpoint/files.h"
#include "server/model/drafts/vocabulary.h"

/* By enum speculation_method. */
static const struct draft_method *const methods[] = {
    [SPECULATE_MTP] = &mtp_method,
    [SPECULATE_EAGLE3] = &eagle3_method,
    [SPECULATE_DFLASH] = &dflash_method,
    [SPECULATE_DSPARK] = &dspark_method,
    [SPECULATE_DRAFT_MODEL] = &plain_draft_method,
};

/* Reading */

static enum speculation_method method_of(const struct fields *config)
{
    for (enum speculation_method method = SPECULATE_MTP; method < ARRAY_LEN(methods); method++)
        if (methods[method]->claims && methods[method]->claims(config))
            return method;
    return SPECULATE_DRAFT_MODEL;
}

/* DFlash and DSpark differ by a head that either kind of folder may have or lack. */
static bool are_alike(enum speculation_method a, enum speculation_method b)
{
    return methods[a]->read == methods[b]->read;
}

static void read_config(struct draft **out, struct model *target, const struct fields *config,
                        const char *folder, const struct model_options *options,
                        enum speculation_method *method)
{
    const enum speculation_method wanted = options->speculation.method;
    *method = wanted == SPECULATE_MTP ? wanted : method_of(config);
    if (wanted != SPECULATE_AUTO && !are_alike(wanted, *method)) {
        fields_fail(config, "the method of this draft is %s, not %s", methods[*method]->name,
                    methods[wanted]->name);
        return;
    }
    struct draft *draft = *out = calloc(1, methods[*method]->size_bytes);
    if (!draft) {
        fields_fail(config, "out of memory");
        return;
    }
    draft->method = methods[*method];
    draft->target = target;
    draft->body.device = target->device;
    draft->body.config.info.dummy_weights = options->dummy_weights;
    draft->folder = folder;
    draft->max_guesses = MAX_GUESSES;
    const struct model_options dense = {.attention = ATTENTION_DENSE,
                                        .kv_format = options->kv_format,
                                        .max_len = INT32_MAX,
                                        .dummy_weights = options->dummy_weights};
    draft->method->read(draft, config, &dense);
    if (!config->err->code && !architecture_is_whole(&draft->body.config.architecture))
        fields_fail(config, "out of memory");
}

int draft_read(struct draft **out, struct model *target, const char *target_folder,
               const struct model_options *options, enum speculation_method *method, struct error *err)
{
    const bool is_head = options->speculation.method == SPECULATE_MTP;
    const char *folder = is_head ? target_folder : options->draft_folder;
    struct fields config;
    if (model_config_open(&config, folder, is_head ? options->config_overrides : NULL, err) < 0)
        return error_status(err);
    struct draft *draft = NULL;
    read_config(&draft, target, &config, folder, options, method);
    json_decref(config.object);
    if (err->code || architecture_check_device(&draft->body.config.architecture, target->device, err) < 0) {
        draft_free(draft);
        return error_wrap(err, "%s/config.json", folder);
    }
    *out = draft;
    return 0;
}

/* Loading */

static void plan_own_weights(void *context, struct weight_plan *plan)
{
    struct draft *draft = context;
    if (draft->method->plan_weights)
        draft->method->plan_weights(draft, plan);
}

int draft_load(struct draft *draft, enum quantization quantization, struct error *err)
{
    struct model *body = &draft->body;
    body->config.plan_more = plan_own_weights;
    body->config.plan_context = draft;
    /* The model's head is most of what an MTP guess reads. A 4-bit model's card may have no room for a copy. */
    if (draft->method == &mtp_method && draft->target->weights.is_fp8) {
        embedding_copy_head(body->config.architecture.embedding);
        quantization = QUANTIZATION_FP8;
    }
    if (model_weights_load(&body->weights, draft->folder, &body->config, quantization, body->device, err) < 0)
        return error_status(err);
    const int32_t n_columns = body->config.architecture.vocab_size,
                  vocab_size = draft->target->config.info.vocab_size;
    if (n_columns == vocab_size || body->config.info.dummy_weights || draft->method == &plain_draft_method)
        return 0;
    return draft_vocabulary_load(&draft->columns, draft->folder, n_columns, vocab_size, body->device, err);
}

void draft_free(struct draft *draft)
{
    if (!draft)
        return;
    struct device *device = draft->body.device;
    device->ops->free(device, draft->columns);
    model_weights_free(&draft->body.weights, device);
    architecture_free(&draft->body.config.architecture);
    free(draft);
}
