/* compiler: what the parts of the compiler share while they build one grammar.
 *
 * A place in the answer is governed by a conjunction of schemas. schema.c follows $ref and allOf and picks
 * each branch of anyOf and oneOf in turn; shapes.c turns what is left into nodes, and asks for the values of
 * the places inside; proofs.c then checks the finished graph. A function that fails fills `err`, and returns
 * false or NULL. */
#pragma once
#include "server/text/grammar/nodes.h"

enum { MAX_CONJUNCTS = 32, MAX_CONSTANTS = 10000 };

struct conjunction {
    const json_t *schemas[MAX_CONJUNCTS];
    size_t n;
};

/* A value, and where it came from. */
struct place {
    struct value value; /* First, so that a value leads back to its place. */
    struct place *previous, *next;
    size_t n_schemas;
    const json_t *schemas[];
};

/* A oneOf, whose branches have yet to be proved disjoint. */
struct one_of {
    const json_t *schema;
    struct one_of *next;
    struct value branches[];
};

struct compiler {
    struct grammar *grammar;
    struct error *err;
    size_t used_bytes, n_steps;
    struct buffer text; /* Scratch. */

    /* Of the schema being compiled. */
    const json_t *root;
    json_t *places_by_schemas, *shapes_by_schemas;
    struct place *first_place, *last_place;
    struct one_of *one_ofs;
    const json_t *inner_id; /* A schema below the root that has an $id. */
    bool has_ref;
};

/* compiler.c */

void *compiler_alloc(struct compiler *c, size_t n_items,
                     size_t item_bytes); /* Zeroed; the grammar owns it. */
void compiler_free_blocks(struct block *blocks);
struct node *compiler_new_node(struct compiler *c, enum node_kind kind);
bool compiler_spend(struct compiler *c, size_t n_steps); /* Against the limit on time. */
bool compiler_out_of_memory(struct compiler *c);
bool compiler_take_word(struct compiler *c, struct word *word); /* Its bytes are c->text, which is emptied. */
int compare_words(const void *a, const void *b);
void sort_words(struct words *words);

/* Fails with the place of the keyword in the schema, then the text. The keyword may be NULL. */
void compiler_blame(struct compiler *c, const json_t *schema, const char *keyword, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
#define compiler_refuse(...) (compiler_blame(__VA_ARGS__), false)

/* schema.c */

/* `also` is a second schema that must hold, or NULL. */
const struct value *compile_schema(struct compiler *c, const json_t *root, const json_t *also);

/* The result is filled in later, so schemas may be recursive. */
const struct value *value_of(struct compiler *c, const struct conjunction *conjunction);

/* Adds a schema found under a keyword of `holder`. NULL adds nothing. */
bool conjoin(struct compiler *c, struct conjunction *to, const json_t *holder, const json_t *schema);

/* keywords.c */

enum type {
    TYPE_NULL = 1,
    TYPE_BOOLEAN = 2,
    TYPE_STRING = 4,
    TYPE_INTEGER = 8,
    TYPE_NUMBER = 16 | TYPE_INTEGER,
    TYPE_ARRAY = 32,
    TYPE_OBJECT = 64,
    TYPE_ANY = 127,
};

/* Refuses keywords that are malformed or that we cannot enforce; the other parts rely on it.
 * *shapes says whether the schema has any keyword for shapes.c. */
bool check_keywords(struct compiler *c, const json_t *schema, bool *shapes);
unsigned allowed_types(const json_t *schema);

/* The tightest of a keyword such as minItems, or of one such as maxItems. */
uint32_t lower_bound(const struct conjunction *all, const char *keyword);
uint32_t upper_bound(const struct conjunction *all, const char *keyword);

/* A keyword that says something about an array's or an object's content, or NULL. */
const char *content_keyword(const json_t *schema);

struct bound_keyword {
    const char *name;
    bool upper, exclusive;
};
extern const struct bound_keyword bound_keywords[4];

/* shapes.c */

bool build_shapes(struct compiler *c, const struct conjunction *all, struct value *out);

/* literals.c */

/* Appends to c->text what follows a string's opening quote. */
bool spell_name(struct compiler *c, const char *text, size_t size_bytes);

/* The constants that all the schemas allow. The list is NULL if none of them has enum or const. */
bool build_constants(struct compiler *c, const struct conjunction *all, struct words *out);
bool sort_constants(struct compiler *c, struct words *words); /* Also drops repeats. */
bool word_may_hold_object(const struct word *word);           /* If so, it may equal a different word. */

/* proofs.c */

/* Fills in the nestings, and refuses a oneOf that may overlap and a root that nothing satisfies. */
bool prove_schema(struct compiler *c);
