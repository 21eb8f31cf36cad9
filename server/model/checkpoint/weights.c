#include "server/model/checkpoint/weights.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "kernels/cpu/host.h"
#include "server/model/checkpoint/ngram_table.h"
#include "server/model/checkpoint/quantized_modules.h"

struct loader {
    struct device *device;
    enum quantization quantization;
    const struct quantization_scheme *scheme;
    bool is_random;
    bool is_quantised; /* The checkpoint's config says so, or it has 4-bit tensors. */
    bool lacks_4bit;   /* The device has no kernels for some 4-bit layer, which is widened instead. */

    /* The plan's lists. */
    const struct planned_matrix *matrices;
    const struct planned_part *planned_parts;
    const struct planned_array *planned_arrays;
    const float *constants;
    const struct planned_table *tables;
    size_t n_matrices, n_parts, n_arrays, n_tables;

    struct transfer *parts, *biases, *arrays; /* One allocation, in this order. */
};

/* Finding tensors */

/* Returns the count of parameters. */
static int64_t find_matrix(struct loader *loader, struct lookup *lookup, const struct planned_matrix *matrix)
{
    const size_t first = matrix->first_part, end = first + matrix->n_parts;
    const int32_t k = matrix->out->w.k;
    bool has_bias = false;
    int64_t n_parameters = 0;
    for (size_t i = first; i < end; i++) {
        const struct stored_rows *rows = &loader->planned_parts[i].rows;
        loader->parts[i] = lookup_part(lookup, &loader->planned_parts[i], k);
        has_bias |= rows->has_bias;
        n_parameters += (int64_t)rows->n_rows * (k + rows->has_bias);
    }
    for (size_t i = first; has_bias && i < end; i++)
        loader->biases[i] = lookup_bias(lookup, &loader->planned_parts[i]);
    return n_parameters;
}

static int64_t find_tensors(struct loader *loader, struct lookup *lookup)
{
    int64_t n_parameters = 0;
    for (size_t i = 0; i < loader->n_matrices; i++)
        n_parameters += find_matrix(loader, lookup, &loader->matrices[i]);
    for (size_t i = 0; i < loader->n_arrays; i++) {
        const struct planned_array *planned = &loader->planned_arrays[i];
        if (planned->name[0]) {
            loader->arrays[i] = lookup_array(lookup, planned->name, planned->array);
            n_parameters += loader->arrays[i].n_rows;
        } else {
            loader->arrays[i].constants = loader->constants + planned->first_constant;
            loader->arrays[i].n_rows = planned->array.n_rows;
        }
        loader->arrays[i].array_type = planned->type;
    }
    for (const struct planned_table *table = loader->tables; table < loader->tables + loader->n_tables;
         table++) {
        ngram_table_find(lookup, table);
        n_parameters += table->out->n_rows * table->shape.head_dim;
    }
    return n_parameters;
}

/* Choosing formats */

static bool multiplies(const struct device *device, enum weight_format format, enum dtype input_type)
{
    const struct core_shape shape = {.format = format, .input_type = input_type};
    return device->core->supports(device, &shape, &(struct error){0}) == 0;
}

/* A device without FP8 products may still keep FP8 weights, and widen them as it multiplies. */
static bool takes_fp8(const struct device *device)
{
    return multiplies(device, WEIGHTS_FP8, DTYPE_FP8) || multiplies(device, WEIGHTS_FP8, DTYPE_BF16);
}

/* The format in which the checkpoint has a part. */
static enum weight_format part_format(const struct transfer *part)
{
    return part->four_bit.layout != FOUR_BIT_NONE ? part->four_bit.format
                                                  : weight_format_of(part->tensor->type);
}

/* The format that holds both exactly, or else bf16. */
static enum weight_format common_format(enum weight_format a, enum weight_format b)
{
    return a == b ? a : is_int4(a) && is_int4(b) ? WEIGHTS_INT4_G32 : WEIGHTS_BF16;
}

/* The format in which the checkpoint has a matrix, or would have it if the weights are random. */
static enum weight_format stored_format(const struct loader *loader, const struct planned_matrix *matrix)
{
    if (loader->is_random)
        return matrix->precision == PRECISION_WIDE
                   ? WEIGHTS_BF16
                   : quantized_module_format(loader->scheme, loader->planned_parts[matrix->first_part].module,
                                             matrix->precision == PRECISION_WIDE_OR_4BIT);
    const struct transfer *parts = loader->parts + matrix->first_part;
    enum weight_format format = part_format(parts);
    for (size_t i = 1; i < matrix->n_parts; i++)
        format = common_format(format, part_format(&parts[i]));
    return format;
}

static bool is_wide(const struct planned_matrix *matrix)
{
    return matrix->precision == PRECISION_WIDE || matrix->precision == PRECISION_WIDE_OR_4BIT;
}

/* While formats are being chosen, a matrix starts with its stored one. */
static enum weight_format format_of(const struct planned_matrix *matrix)
{
    return matrix->out->w.format;
}

static bool can_stay_4bit(const struct loader *loader, const struct planned_matrix *matrix)
{
    return is_4bit(format_of(matrix)) && matrix->precision != PRECISION_WIDE &&
           multiplies(loader->device, format_of(matrix), DTYPE_BF16);
}

/* A quantised checkpoint left its other layers alone for a reason, so `auto` does too. */
static bool wants_fp8(const struct loader *loader, const struct planned_matrix *first,
                      const struct planned_matrix *last)
{
    if (is_wide(first))
        return false;
    if (loader->quantization != QUANTIZATION_AUTO)
        return loader->quantization == QUANTIZATION_FP8;
    for (const struct planned_matrix *matrix = first; loader->is_quantised && matrix <= last; matrix++) {
        const bool is_left_alone = weight_format_traits(format_of(matrix))->bits > 8;
        if (matrix->precision != PRECISION_FOLLOWING && (is_left_alone || can_stay_4bit(loader, matrix)))
            return false;
    }
    return loader->device->kind != DEVICE_CPU && takes_fp8(loader->device);
}

/* For matrices that are decided together. They share the type of their inputs, and those that are not 4-bit share
 * a format. */
static void choose_format(struct loader *loader, const struct planned_matrix *first,
                          const struct planned_matrix *last)
{
    enum weight_format shared = N_WEIGHT_FORMATS;
    for (const struct planned_matrix *matrix = first; matrix <= last; matrix++) {
        const enum weight_format stored = is_4bit(format_of(matrix)) ? WEIGHTS_BF16 : format_of(matrix);
        if (!can_stay_4bit(loader, matrix))
            shared = shared == N_WEIGHT_FORMATS ? stored : common_format(shared, stored);
    }
    const bool in_fp8 = wants_fp8(loader, first, last);
    if (in_fp8)
        shared = WEIGHTS_FP8;
    else if (shared == N_WEIGHT_FORMATS || (is_wide(first) && shared == WEIGHTS_FP8) ||
             !multiplies(loader->device, shared, DTYPE_BF16))
        shared = WEIGHTS_BF16;
    for (const struct planned_matrix *matrix = first; matrix <= last; matrix++) {
        if (is_4bit(format_of(matrix)) && !is_wide(matrix) && !can_stay_4bit(loader, matrix))
            loader->lacks_4bit = true;
        if (in_fp8 || !can_stay_4bit(loader, matrix))
            matrix->out->w.format = shared;
        matrix->out->in_type =
            in_fp8 && multiplies(loader->device, WEIGHTS_FP8, DTYPE_FP8) ? DTYPE_FP8 : DTYPE_BF16;
    }
}

static void choose_formats(struct loader *loader)
{
    for (size_t i = 0; i < loader->n_matrices; i++) {
        loader->matrices[i].out->w.format = stored_format(loader, &loader->matrices[i]);
        loader->is_quantised |= is_4bit(format_of(&loader->matrices[i]));
    }
    for (size_t first = 0, i = 0; i < loader->n_matrices; i++) {
        const enum precision next =
            i + 1 < loader->n_matrices ? loader->matrices[i + 1].precision : PRECISION_BY_FLAG;
        if (next == PRECISION_AS_PREVIOUS || next == PRECISION_FOLLOWING)
            continue;
        choose_format(loader, &loader->matrices[first], &loader->matrices[i]);
        first = i + 1;
    }
}

static void note_commonest_format(struct model_weights *out, const struct loader *loader)
{
    int64_t counts[N_WEIGHT_FORMATS][2] = {0}, most = 0;
    out->format = weight_format_traits(WEIGHTS_F32)->name; /* Arrays, if there is nothing else. */
    for (size_t i = 0; i < loader->n_matrices; i++) {
        const struct projection *projection = loader->matrices[i].out;
        const enum weight_format format = projection->w.format;
        const bool widened = format == WEIGHTS_FP8 && projection->in_type != DTYPE_FP8;
        if (!is_wide(&loader->matrices[i]))
            counts[format][widened] += (int64_t)projection->w.n * projection->w.k;
        if (counts[format][widened] > most) {
            most = counts[format][widened];
            out->format = widened ? "FP8 weights only" : weight_format_traits(format)->name;
            out->is_fp8 = format == WEIGHTS_FP8;
        }
    }
}

/* Placing. With an arena that has no memory, these only measure. */

static void place_matrix(const struct loader *loader, struct arena *arena,
                         const struct planned_matrix *matrix)
{
    struct transfer *parts = loader->parts + matrix->first_part,
                    *biases = loader->biases + matrix->first_part;
    struct weights *w = &matrix->out->w;
    const size_t column_bytes = ROUND_UP(w->n, WEIGHT_TILE) * sizeof(float);
    const size_t scales_bytes = weight_scales_size_bytes(w->n, w->k, w->format);
    const size_t orders_bytes = (size_t)CEIL_DIV(w->n, WEIGHT_TILE) * w->k * sizeof *w->input_orders;
    bool has_row_scales = w->format == WEIGHTS_NVFP4, is_reordered = false;
    for (size_t i = 0; i < matrix->n_parts; i++) {
        has_row_scales |= w->format == WEIGHTS_FP8 && parts[i].scale_kind == SCALES_PER_ROW;
        is_reordered |= is_4bit(w->format) && parts[i].four_bit.input_groups;
    }

    w->data = arena_take(arena, weights_size_bytes(w->n, w->k, w->format));
    w->scales = scales_bytes ? arena_take(arena, scales_bytes) : NULL;
    w->row_scales = has_row_scales ? arena_take(arena, column_bytes) : NULL;
    w->input_orders = is_reordered ? arena_take(arena, orders_bytes) : NULL;
    float *bias = biases->n_rows ? arena_take(arena, column_bytes) : NULL;
    matrix->out->bias = bias;
    for (size_t i = 0; i < matrix->n_parts; i++) {
        parts[i].matrix = *w;
        if (bias)
            biases[i].array = (char *)(bias + (size_t)parts[i].tile * WEIGHT_TILE);
    }
}

static bool same_constants(const struct transfer *a, const struct transfer *b)
{
    return a->constants && b->constants && a->n_rows == b->n_rows &&
           memcmp((const char *)a->constants, (const char *)b->constants, a->n_rows * sizeof(float)) == 0;
}

/* Layers then find their RoPE table in the device's cache, where the layer before left it. */
static void place_array(const struct loader *loader, struct arena *arena, size_t index)
{
    struct transfer *array = &loader->arrays[index];
    const struct transfer *twin = array->constants ? loader->arrays : array;
    while (twin < array && !same_constants(twin, array))
        twin++;
    array->array =
        twin < array
            ? twin->array
            : arena_take(arena, ROUND_UP(array->n_rows, WEIGHT_TILE) * dtype_size_bytes(array->array_type));
    memcpy(loader->planned_arrays[index].out, (const void *)&array->array, sizeof array->array);
}

static size_t place(const struct loader *loader, void *memory)
{
    struct arena arena = {.memory = memory};
    for (size_t i = 0; i < loader->n_matrices; i++)
        place_matrix(loader, &arena, &loader->matrices[i]);
    for (size_t i = 0; i < loader->n_arrays; i++)
        place_array(loader, &arena, i);
    return arena.used_bytes;
}

static size_t place_tables(const struct loader *loader, void *memory)
{
    struct arena arena = {.memory = memory};
    for (size_t i = 0; i < loader->n_tables; i++)
        loader->tables[i].out->rows = arena_take(&arena, ngram_table_size_bytes(&loader->tables[i]));
    return arena.used_bytes;
}

/* Loading */

static int fill_host_memory(struct model_weights *out, const struct loader *loader, struct lookup *lookup)
{
    const size_t size_bytes = place_tables(loader, NULL);
    if (size_bytes == 0 || device_is_dry(loader->device))
        return 0;
    /* The host grants memory that it does not have, and kills the process that fills it. */
    size_t free_bytes, total_bytes;
    host_memory(&free_bytes, &total_bytes);
    out->host_memory =
        size_bytes <= free_bytes ? loader->device->ops->alloc_host(loader->device, size_bytes) : NULL;
    if (!out->host_memory)
        return error_set(lookup->err, ENOMEM,
                         "%s: the n-gram table needs %.1f GiB of host memory, but %.1f GiB are free",
                         lookup->folder, size_bytes / 0x1p30, free_bytes / 0x1p30);
    place_tables(loader, out->host_memory);
    for (size_t i = 0; i < loader->n_tables; i++)
        if (ngram_table_fill(lookup, &loader->tables[i]) < 0)
            return error_status(lookup->err);
    return 0;
}

static int fill_memory(struct model_weights *out, const struct loader *loader, const char *folder,
                       struct error *err)
{
    struct device *device = loader->device;
    size_t size_bytes = place(loader, NULL), free_bytes, total_bytes;
    device->ops->memory_info(device, &free_bytes, &total_bytes);
    /* The host grants memory that it does not have, and kills the process that fills it. */
    out->memory = device->kind != DEVICE_CPU || size_bytes <= free_bytes
                      ? device->ops->alloc(device, size_bytes)
                      : NULL;
    if (!out->memory)
        return error_set(err, ENOMEM,
                         "%s: the weights need %.2f GiB, but %s has %.2f GiB free; free some, or take %sa "
                         "smaller model",
                         folder, size_bytes / 0x1p30, device->name, free_bytes / 0x1p30,
                         loader->quantization == QUANTIZATION_NONE ? "--quantization fp8 or " : "");
    if (device_is_dry(device))
        return 0;
    place(loader, out->memory);
    return (loader->is_random ? transfer_random : transfer_files)(
        device, loader->parts, 2 * loader->n_parts + loader->n_arrays, err);
}

static int carry_out(struct model_weights *out, struct loader *loader, const struct weight_plan *plan,
                     struct lookup *lookup, const struct model_config *config)
{
    struct error *err = lookup->err;
    loader->matrices = (const struct planned_matrix *)plan->matrices.data;
    loader->planned_parts = (const struct planned_part *)plan->parts.data;
    loader->planned_arrays = (const struct planned_array *)plan->arrays.data;
    loader->constants = (const float *)plan->constants.data;
    loader->n_matrices = plan->matrices.size_bytes / sizeof *loader->matrices;
    loader->n_parts = plan->parts.size_bytes / sizeof *loader->planned_parts;
    loader->n_arrays = plan->arrays.size_bytes / sizeof *loader->planned_arrays;
    loader->tables = (const struct planned_table *)plan->tables.data;
    loader->n_tables = plan->tables.size_bytes / sizeof *loader->tables;
    if (!plan->tables.failed && !plan->matrices.failed && !plan->parts.failed && !plan->arrays.failed &&
        !plan->constants.failed)
        loader->parts = calloc(2 * loader->n_parts + loader->n_arrays, sizeof *loader->parts);
    if (!loader->parts)
        return error_set(err, ENOMEM, "out of memory");
    loader->biases = loader->parts + loader->n_parts;
    loader->arrays = loader->biases + loader->n_parts;

    out->n_parameters = find_tensors(loader, lookup);
    lookup_refuse_leftovers(lookup, config->family, config->tensor_scope ? config->tensor_scope : "");
    if (err->code)
        return error_status(err);
    choose_formats(loader);
    note_commonest_format(out, loader);
    if (loader->lacks_4bit)
        log_warning("%s has no 4-bit kernels, so these weights are widened to %s and take %.1f GiB",
                    loader->device->name, out->format, place(loader, NULL) / 0x1p30);
    const int rc = fill_memory(out, loader, lookup->folder, err);
    return rc < 0 ? rc : fill_host_memory(out, loader, lookup);
}

int model_weights_load(struct model_weights *out, const char *folder, struct model_config *config,
                       enum quantization quantization, struct device *device, struct error *err)
{
    if (quantization == QUANTIZATION_FP8 && !takes_fp8(device))
        return error_set(err, EINVAL, "%s cannot multiply FP8; use --quantization none", device->name);
    struct quantization_scheme scheme = {0};
    if (config->is_quantised && quantization_open(&scheme, folder, err) < 0)
        return error_status(err);
    struct loader loader = {
        .scheme = &scheme,
        .device = device,
        .quantization = quantization,
        .is_random = config->info.dummy_weights,
        .is_quantised = config->is_quantised,
    };
    struct checkpoint checkpoint = {0};
    if (!loader.is_random && checkpoint_open(&checkpoint, folder, err) < 0) {
        quantization_close(&scheme);
        return error_status(err);
    }

    err->code = 0;
    struct lookup lookup = lookup_start(folder, loader.is_random ? NULL : &checkpoint, &scheme, err);
    struct weight_plan plan = {.count_rows = loader.is_random ? NULL : lookup_count_rows,
                               .skip = loader.is_random ? NULL : lookup_skip,
                               .checkpoint = &lookup};
    if (config->plan_more)
        config->plan_more(config->plan_context, &plan);
    architecture_plan_weights(&config->architecture, &plan);
    struct model_weights weights = {.has_draft_head =
                                        !loader.is_random && checkpoint_take(&checkpoint, "mtp.fc.weight")};
    int rc = carry_out(&weights, &loader, &plan, &lookup, config);
    if (rc == 0)
        *out = weights;
    else
        model_weights_free(&weights, device);
    free(loader.parts);
    weight_plan_free(&plan);
    checkpoint_close(&checkpoint);
    quantization_close(&scheme);
    return rc;
}

void model_weights_free(struct model_weights *weights, struct device *device)
{
    device->ops->free_host(device, weights->host_memory);
    device->ops->free(device, weights->memory);
}
