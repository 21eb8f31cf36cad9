/* Turns schemas that all hold, with no choice left among them, into a node for each type that they allow. */
#include "base/macros.h"
#include "server/text/characters.h"
#include "server/text/grammar/compiler.h"
#include "server/text/grammar/string_lexer.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_SHAPES = 5, MAX_PROPERTIES = 1024, STEPS_PER_BOUND = 128 };

static struct node *add_node(struct compiler *c, struct value *to, enum node_kind kind)
{
    return to->nodes[to->n_nodes++] = compiler_new_node(c, kind);
}

static bool any_has(const struct conjunction *all, const char *keyword)
{
    for (size_t i = 0; i < all->n; i++)
        if (json_object_get(all->schemas[i], keyword))
            return true;
    return false;
}

static bool add_words(struct compiler *c, struct words words, struct value *out)
{
    struct node *node = add_node(c, out, NODE_WORDS);
    if (node)
        node->words = words;
    return node;
}

static bool add_null_and_booleans(struct compiler *c, unsigned types, struct value *out)
{
    struct words words = {.list = compiler_alloc(c, 3, sizeof *words.list)};
    if (!words.list)
        return false;
    if (types & TYPE_BOOLEAN) {
        words.list[words.n++] = (struct word){"true", .size_bytes = 4};
        words.list[words.n++] = (struct word){"false", .size_bytes = 5};
    }
    if (types & TYPE_NULL)
        words.list[words.n++] = (struct word){"null", .size_bytes = 4};
    sort_words(&words);
    return add_words(c, words, out);
}

static bool add_string(struct compiler *c, const struct conjunction *all, struct value *out)
{
    const uint32_t min_length = lower_bound(all, "minLength"), max_length = upper_bound(all, "maxLength");
    const struct format *format = NULL;
    for (size_t i = 0; i < all->n; i++) {
        const json_t *schema = all->schemas[i];
        const char *name = json_string_value(json_object_get(schema, "format"));
        if (!name)
            continue;
        const struct format *named = format_find(name);
        if (!named)
            return compiler_refuse(c, schema, "format",
                                   "cannot be enforced; only date, time, date-time and uuid can");
        if (format && format != named)
            return compiler_refuse(c, schema, "format", "cannot be enforced beside another format");
        format = named;
        if (min_length > format->min_length || max_length < format->max_length)
            return compiler_refuse(c, schema, "format",
                                   "cannot be enforced beside this minLength or maxLength");
    }
    if (min_length > max_length)
        return true;
    struct node *node = add_node(c, out, format ? NODE_FORMAT : NODE_STRING);
    if (node && format) {
        node->format = format;
    } else if (node) {
        node->string.min_length = min_length;
        node->string.max_length = max_length;
    }
    return node;
}

static bool add_number(struct compiler *c, const struct conjunction *all, bool integer, struct value *out)
{
    struct number_range range = number_range_all(integer);
    for (size_t i = 0; i < all->n; i++) {
        for (const struct bound_keyword *k = bound_keywords; k < bound_keywords + ARRAY_LEN(bound_keywords);
             k++) {
            const json_t *bound = json_object_get(all->schemas[i], k->name);
            if (!bound)
                continue;
            if (!compiler_spend(c, json_is_real(bound) ? STEPS_PER_BOUND : 1))
                return false;
            number_range_limit(&range, bound, k->upper, k->exclusive);
            if (range.lowest > range.highest)
                return compiler_refuse(c, all->schemas[i], k->name, "leaves no %s",
                                       integer ? "integer of 64 bits"
                                               : "number of up to 64 bits and 18 decimals");
        }
    }
    struct node *node = add_node(c, out, NODE_NUMBER);
    if (node)
        node->number = range;
    return node;
}

/* Before draft 2020-12, prefixItems and items were called items and additionalItems. */
static const json_t *prefix_of(const json_t *schema)
{
    const json_t *items = json_object_get(schema, "items");
    return json_is_array(items) ? items : json_object_get(schema, "prefixItems");
}

static const struct value *item_value(struct compiler *c, const struct conjunction *all, size_t index)
{
    struct conjunction inner = {0};
    for (size_t i = 0; i < all->n; i++) {
        const json_t *schema = all->schemas[i], *item = json_array_get(prefix_of(schema), index);
        if (!item)
            item = json_object_get(schema, "items");
        if (json_is_array(item))
            item = json_object_get(schema, "additionalItems");
        if (!conjoin(c, &inner, schema, item))
            return NULL;
    }
    return compiler_spend(c, all->n) ? value_of(c, &inner) : NULL;
}

static bool add_array(struct compiler *c, const struct conjunction *all, struct value *out)
{
    struct array array = {.min_items = lower_bound(all, "minItems"),
                          .max_items = upper_bound(all, "maxItems")};
    if (array.min_items > array.max_items)
        return true;
    for (size_t i = 0; i < all->n; i++)
        array.n_prefix = MAX(array.n_prefix, json_array_size(prefix_of(all->schemas[i])));
    array.prefix = compiler_alloc(c, array.n_prefix, sizeof(struct value *));
    if (!array.prefix)
        return false;
    for (uint32_t i = 0; i < array.n_prefix; i++)
        if (!(array.prefix[i] = item_value(c, all, i)))
            return false;
    array.rest = item_value(c, all, array.n_prefix);
    struct node *node = array.rest ? add_node(c, out, NODE_ARRAY) : NULL;
    if (node)
        node->array = array;
    return node;
}

/* A NULL name stands for any key that no schema lists. */
static const struct value *member_value(struct compiler *c, const struct conjunction *all, const char *name)
{
    struct conjunction inner = {0};
    for (size_t i = 0; i < all->n; i++) {
        const json_t *schema = all->schemas[i];
        const json_t *member = name ? json_object_get(json_object_get(schema, "properties"), name) : NULL;
        if (!conjoin(c, &inner, schema, member ? member : json_object_get(schema, "additionalProperties")))
            return NULL;
    }
    return compiler_spend(c, all->n * (1 + (name ? strlen(name) / 64 : 0))) ? value_of(c, &inner) : NULL;
}

static bool add_name(struct compiler *c, const json_t *schema, json_t *names, const char *name, bool required)
{
    if (!compiler_spend(c, 4 + strlen(name) / 64))
        return false;
    if (json_object_set_new_nocheck(names, name, json_boolean(required)) < 0)
        return compiler_out_of_memory(c);
    return json_object_size(names) <= MAX_PROPERTIES ||
           compiler_refuse(c, schema, required ? "required" : "properties", "has more than %d names",
                           MAX_PROPERTIES);
}

/* Maps each name, in the order in which they are written, to whether it is required. */
static bool collect_names(struct compiler *c, const struct conjunction *all, json_t *names)
{
    const char *name;
    json_t *json;
    for (size_t i = 0; i < all->n; i++) {
        json_t *properties = json_object_get(all->schemas[i], "properties");
        json_object_foreach(properties, name,
                            json) if (!add_name(c, all->schemas[i], names, name, false)) return false;
    }
    for (size_t i = 0; i < all->n; i++) {
        const json_t *required = json_object_get(all->schemas[i], "required");
        for (size_t j = 0; (json = json_array_get(required, j)); j++) {
            if (strlen(json_string_value(json)) != json_string_length(json))
                return compiler_refuse(c, all->schemas[i], "required", "has a name with \\u0000 in it");
            if (!add_name(c, all->schemas[i], names, json_string_value(json), true))
                return false;
        }
    }
    return true;
}

static uint64_t hash_name(const char *name)
{
    uint64_t hash = 0;
    for (; *name; name += character_size(*name))
        hash = name_hash_add(hash, (uint32_t)character_at(name));
    return hash;
}

static int compare_hashes(const void *a, const void *b)
{
    const uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;
    return (x > y) - (x < y);
}

static bool fill_properties(struct compiler *c, const struct conjunction *all, json_t *names,
                            struct object *o)
{
    const uint32_t n = json_object_size(names);
    if (!(o->properties = compiler_alloc(c, n, sizeof *o->properties)) ||
        !(o->keys.list = compiler_alloc(c, n, sizeof *o->keys.list)) ||
        !(o->hashes = compiler_alloc(c, n, sizeof *o->hashes)) ||
        !(o->next_required = compiler_alloc(c, n + 1, sizeof *o->next_required)))
        return false;
    const char *name;
    json_t *required;
    json_object_foreach(names, name, required)
    {
        const uint32_t i = o->keys.n++;
        o->properties[i] = (struct property){member_value(c, all, name), .required = json_is_true(required)};
        if (!o->properties[i].value || !spell_name(c, name, strlen(name)) ||
            !compiler_take_word(c, &o->keys.list[i]))
            return false;
        o->keys.list[i].property = i;
        o->hashes[i] = hash_name(name);
    }
    sort_words(&o->keys);
    qsort(o->hashes, n, sizeof *o->hashes, compare_hashes);
    o->next_required[n] = n;
    for (uint32_t i = n; i-- > 0;)
        o->next_required[i] = o->properties[i].required ? i : o->next_required[i + 1];
    return true;
}

static bool add_object(struct compiler *c, const struct conjunction *all, struct value *out)
{
    struct node *node = add_node(c, out, NODE_OBJECT);
    if (!node)
        return false;
    json_t *names = json_object();
    if (!names)
        return compiler_out_of_memory(c);
    const bool filled = collect_names(c, all, names) && fill_properties(c, all, names, &node->object);
    json_decref(names);
    /* Whoever lists properties and says nothing of others does not expect any. */
    if (!filled || (any_has(all, "properties") && !any_has(all, "additionalProperties")))
        return filled;
    node->object.others = member_value(c, all, NULL);
    return node->object.others;
}

bool build_shapes(struct compiler *c, const struct conjunction *all, struct value *out)
{
    struct words constants;
    out->nodes = compiler_alloc(c, MAX_SHAPES, sizeof(struct node *));
    if (!out->nodes || !compiler_spend(c, 8 * all->n) || !build_constants(c, all, &constants))
        return false;
    if (constants.list)
        return !constants.n || add_words(c, constants, out);

    unsigned types = TYPE_ANY;
    for (size_t i = 0; i < all->n; i++)
        types &= allowed_types(all->schemas[i]);
    if (!any_has(all, "type") && any_has(all, "properties")) {
        if (!add_object(c, all, out))
            return false;
        out->nodes[0]->type_guessed = true;
        return true;
    }
    return (!(types & TYPE_OBJECT) || add_object(c, all, out)) &&
           (!(types & TYPE_ARRAY) || add_array(c, all, out)) &&
           (!(types & TYPE_STRING) || add_string(c, all, out)) &&
           (!(types & TYPE_NUMBER) || add_number(c, all, (types & TYPE_NUMBER) == TYPE_INTEGER, out)) &&
           (!(types & (TYPE_NULL | TYPE_BOOLEAN)) || add_null_and_booleans(c, types, out));
}
