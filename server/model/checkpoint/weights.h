/* weights: puts the tensors that an architecture plans onto a device, each in the format that suits both.
 * A damaged checkpoint fails before any of its data is read. */
#pragma once
#include "server/model/config.h"

struct model_weights {
    void *host_memory; /* For n-gram tables, or NULL. */
    void *memory;      /* One allocation on the device holds everything. */
    int64_t n_parameters;
    bool has_draft_head; /* The checkpoint has one. */
    const char *format;  /* For the log: the one that most of the layers' parameters have. */
    bool is_fp8;         /* Of that format. */
};

/* Stores the weights' addresses in the config's sublayers and norms, and returns with the device idle.
 * On failure there is nothing to free. */
int model_weights_load(struct model_weights *out, const char *folder, struct model_config *config,
                       enum quantization quantization, struct device *device, struct error *err);

void model_weights_free(struct model_weights *weights, struct device *device);
