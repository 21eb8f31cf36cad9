/* spelling: finds which of some names a mistyped word was meant to be. */
#pragma once
#include <stddef.h>

/* Starts with the word alone. */
struct spelling {
    const char *word;
    size_t word_bytes;
    const char *nearest; /* NULL until a name is near enough. The first wins a tie. */
    size_t distance;
};

void spelling_offer(struct spelling *spelling, const char *name);
