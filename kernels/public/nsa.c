/* libskim's NSA layer. */
#include "kernels/public/checks.h"
#include "kernels/training/nsa_module.h"

#include <stdlib.h>

struct skim_nsa {
    struct nsa_module *module;
    bool learned;
};

static bool narrow(int32_t *out, const char *name, int64_t value)
{
    *out = (int32_t)value;
    return check_range(name, value, 0, INT32_MAX, 1);
}

/* The module itself checks the sizes against each other. */
static bool read_config(struct nsa_module_config *out, const struct skim_nsa_config *config)
{
#define NARROW(to, field) narrow(&(to)->field, #field, config->field)
    *out = (struct nsa_module_config){
        .size_bytes = sizeof *out,
        .inv_freq = config->inv_freq,
        .shape = {.learned = !config->mean_pooling, .gate_per_head = config->gate_per_head},
    };
    struct nsa_shape *shape = &out->shape;
    return check_given("inv_freq", config->inv_freq) &&
           check_type(&out->type, "type", config->type, SKIM_F16) && NARROW(out, hidden_size) &&
           NARROW(out, n_heads) && NARROW(out, n_kv_heads) && NARROW(out, head_dim) &&
           NARROW(shape, window_tokens) && NARROW(shape, window_stride) && NARROW(shape, block_tokens) &&
           NARROW(shape, topk) && NARROW(shape, init_blocks) && NARROW(shape, local_blocks) &&
           NARROW(shape, sliding_keys) && CHECK_RANGE(config, mean_pooling, 0, 1) &&
           CHECK_RANGE(config, gate_per_head, 0, 1);
#undef NARROW
}

int skim_nsa_new(struct skim_nsa **out, struct skim_device *device, const struct skim_nsa_config *config)
{
    struct nsa_module_config inner;
    if (!check_given("out", out) || !check_given("device", device) ||
        !check_struct("config", config, sizeof *config) || !check_given("cu_seqlens", config->cu_seqlens) ||
        !CHECK_RANGE(config, n_seqs, 1, INT32_MAX - 1) || !read_config(&inner, config))
        return -EINVAL;
    struct skim_nsa *nsa = malloc(sizeof *nsa);
    if (!nsa)
        return error_set(&last_error, ENOMEM, "out of memory");
    nsa->learned = inner.shape.learned;
    int rc = nsa_module_new(&nsa->module, device->inner, &inner, config->cu_seqlens, (int32_t)config->n_seqs,
                            &last_error);
    if (rc < 0)
        free(nsa);
    else
        *out = nsa;
    return rc;
}

void skim_nsa_free(struct skim_nsa *nsa)
{
    if (nsa)
        nsa_module_free(nsa->module);
    free(nsa);
}

size_t skim_nsa_saved_bytes(const struct skim_nsa *nsa)
{
    return nsa_module_saved_bytes(nsa->module);
}

size_t skim_nsa_forward_workspace_bytes(const struct skim_nsa *nsa)
{
    return nsa_module_workspace_bytes(nsa->module, false);
}

size_t skim_nsa_backward_workspace_bytes(const struct skim_nsa *nsa)
{
    return nsa_module_workspace_bytes(nsa->module, true);
}

static bool read_parameters(struct nsa_parameters *out, const struct skim_nsa *nsa, const char *name,
                            const struct skim_nsa_parameters *p)
{
    if (!check_struct(name, p, sizeof *p))
        return false;
    *out = (struct nsa_parameters){p->proj_q, p->proj_k,       p->proj_v,         p->proj_o,
                                   p->gate,   p->compress_key, p->compress_value, p->intra_block_pe};
    bool ok = CHECK_MEMORY(p, proj_q) && CHECK_MEMORY(p, proj_k) && CHECK_MEMORY(p, proj_v) &&
              CHECK_MEMORY(p, proj_o) && CHECK_MEMORY(p, gate);
    if (ok && nsa->learned)
        ok = CHECK_MEMORY(p, compress_key) && CHECK_MEMORY(p, compress_value) &&
             CHECK_MEMORY(p, intra_block_pe);
    if (!ok)
        error_prepend(&last_error, "%s", name);
    return ok;
}

static bool read_pass(struct nsa_pass *out, const struct skim_nsa *nsa, const struct skim_nsa_pass *pass)
{
    if (!check_given("nsa", nsa) || !check_struct("pass", pass, sizeof *pass))
        return false;
    *out = (struct nsa_pass){.x = pass->x, .saved = pass->saved, .workspace = pass->workspace};
    return CHECK_MEMORY(pass, x) && CHECK_MEMORY(pass, saved) && CHECK_MEMORY(pass, workspace) &&
           read_parameters(&out->parameters, nsa, "parameters", pass->parameters);
}

int skim_nsa_forward(const struct skim_nsa *nsa, const struct skim_nsa_pass *pass, void *y)
{
    struct nsa_pass inner;
    if (!read_pass(&inner, nsa, pass) || !check_memory("y", y))
        return -EINVAL;
    nsa_module_forward(nsa->module, &inner, y);
    return 0;
}

int skim_nsa_backward(const struct skim_nsa *nsa, const struct skim_nsa_pass *pass, const void *d_y,
                      void *d_x, const struct skim_nsa_parameters *gradients)
{
    struct nsa_pass inner;
    struct nsa_parameters inner_gradients;
    if (!read_pass(&inner, nsa, pass) || !check_memory("d_y", d_y) || !check_memory("d_x", d_x) ||
        !read_parameters(&inner_gradients, nsa, "gradients", gradients))
        return -EINVAL;
    nsa_module_backward(nsa->module, &inner, d_y, d_x, &inner_gradients);
    return 0;
}
