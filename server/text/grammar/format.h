/* format: reads a string of one of the formats that we enforce, a byte at a time. Dates and times are
 * those of RFC 3339 that every parser takes: from the year 1, upper case, and without leap seconds. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

struct format {
    const char *name;
    const char *layout;
    uint32_t min_length, max_length;
};

const struct format *format_find(const char *name); /* Or NULL. */

struct format_lexer { /* Starts as {0}. */
    uint16_t at;      /* In the layout. */
    uint16_t field, n_digits;
    uint16_t year, month;
};

bool format_lexer_step(struct format_lexer *lexer, const struct format *format, uint8_t byte);
bool format_lexer_is_complete(const struct format_lexer *lexer, const struct format *format);
