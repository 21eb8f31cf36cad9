#include "server/text/grammar/format.h"

#include "base/macros.h"
#include "server/text/grammar/string_lexer.h"

#include <string.h>

enum { MAX_SECOND_DECIMALS = 9 };

/* In a layout, y is a year; n, d, h and m are a month, a day, an hour, and a minute or second; x is a hex
 * digit; f is a second's decimals, if any; z is the sign of the offset, or a Z that stands for all of it. */
static const struct format formats[] = {
    {"date", "y-n-d", 10, 10},
    {"time", "h:m:mfzh:m", 9, 24},
    {"date-time", "y-n-dTh:m:mfzh:m", 20, 35},
    {"uuid", "xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx", 36, 36},
};

const struct format *format_find(const char *name)
{
    for (size_t i = 0; i < ARRAY_LEN(formats); i++)
        if (strcmp(name, formats[i].name) == 0)
            return &formats[i];
    return NULL;
}

static int days_in_month(int year, int month)
{
    if (month == 2)
        return 28 + (year % 4 == 0 && (year % 100 != 0 || year % 400 == 0));
    return 30 + (month + month / 8) % 2;
}

static bool read_field(struct format_lexer *lexer, uint8_t byte, int n_digits, int lowest, int highest)
{
    if (byte < '0' || byte > '9')
        return false;
    lexer->field = lexer->n_digits ? lexer->field * 10 + byte - '0' : byte - '0';
    int width = 1;
    for (int i = ++lexer->n_digits; i < n_digits; i++)
        width *= 10;
    if (lexer->n_digits == n_digits) {
        lexer->n_digits = 0;
        lexer->at++;
    }
    return lexer->field * width <= highest && (lexer->field + 1) * width > lowest;
}

static bool read_zone(struct format_lexer *lexer, const struct format *format, uint8_t byte)
{
    *lexer = (struct format_lexer){.at = byte == 'Z' ? strlen(format->layout) : lexer->at + 1u};
    return byte == 'Z' || byte == '+' || byte == '-';
}

/* n_digits counts the point too. */
static bool read_decimals(struct format_lexer *lexer, const struct format *format, uint8_t byte)
{
    if (lexer->n_digits ? byte >= '0' && byte <= '9' : byte == '.')
        return lexer->n_digits++ <= MAX_SECOND_DECIMALS;
    lexer->at++;
    return lexer->n_digits != 1 && read_zone(lexer, format, byte);
}

bool format_lexer_step(struct format_lexer *lexer, const struct format *format, uint8_t byte)
{
    const uint8_t expected = (uint8_t)format->layout[lexer->at];
    bool fits;
    switch (expected) {
    case 'y':
        fits = read_field(lexer, byte, 4, 1, 9999);
        lexer->year = lexer->field;
        return fits;
    case 'n':
        fits = read_field(lexer, byte, 2, 1, 12);
        lexer->month = lexer->field;
        return fits;
    case 'd':
        return read_field(lexer, byte, 2, 1, days_in_month(lexer->year, lexer->month));
    case 'h':
        return read_field(lexer, byte, 2, 0, 23);
    case 'm':
        return read_field(lexer, byte, 2, 0, 59);
    case 'f':
        return read_decimals(lexer, format, byte);
    default:
        lexer->at++;
        return expected == 'x' ? hex_digit_value(byte) >= 0 : expected && byte == expected;
    }
}

bool format_lexer_is_complete(const struct format_lexer *lexer, const struct format *format)
{
    return !format->layout[lexer->at];
}
