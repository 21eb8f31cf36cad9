#include "server/text/grammar/string_lexer.h"

#include <string.h>

/* The range of the second byte rules out overlong forms, surrogates and whatever lies above U+10FFFF. */
static bool start_utf8(struct string_lexer *lexer, uint8_t lead)
{
    const uint8_t n_left = 1 + (lead >= 0xe0) + (lead >= 0xf0);
    *lexer = (struct string_lexer){
        .phase = STRING_UTF8,
        .code = lead & 0x3f >> n_left,
        .n_left = n_left,
        .lowest = 0x80 + 0x20 * (lead == 0xe0) + 0x10 * (lead == 0xf0),
        .highest = 0xbf - 0x20 * (lead == 0xed) - 0x30 * (lead == 0xf4),
    };
    return lead >= 0xc2 && lead <= 0xf4;
}

static bool continue_utf8(struct string_lexer *lexer, uint8_t byte)
{
    if (byte < lexer->lowest || byte > lexer->highest)
        return false;
    lexer->code = lexer->code << 6 | (byte & 0x3f);
    lexer->lowest = 0x80;
    lexer->highest = 0xbf;
    if (--lexer->n_left == 0)
        *lexer = (struct string_lexer){.code = lexer->code};
    return true;
}

static bool read_escape(struct string_lexer *lexer, uint8_t byte)
{
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    const char *letter = memchr(letters, byte, sizeof letters - 1);
    if (letter)
        *lexer = (struct string_lexer){.code = (uint8_t)meanings[letter - letters]};
    else
        *lexer = (struct string_lexer){.phase = STRING_HEX, .n_left = 4};
    return letter || byte == 'u';
}

/* The halves of a pair collect side by side in `code`. */
static bool read_hex(struct string_lexer *lexer, uint8_t byte)
{
    const int digit = hex_digit_value(byte);
    if (digit < 0)
        return false;
    const uint32_t code = lexer->code = lexer->code << 4 | (uint32_t)digit;
    const bool second_half = lexer->phase == STRING_PAIR_HEX;
    switch (--lexer->n_left) {
    case 3:
        return !second_half || digit == 0xd;
    case 2:
        return second_half == ((code & 0xfc) == 0xdc);
    case 1:
        return true;
    default:
        if (second_half)
            lexer->code = 0x10000 + ((code >> 16 & 0x3ff) << 10 | (code & 0x3ff));
        lexer->phase = !second_half && (code & 0xfc00) == 0xd800 ? STRING_PAIR_BACKSLASH : STRING_BETWEEN;
        return code != 0;
    }
}

bool string_lexer_step_slowly(struct string_lexer *lexer, uint8_t byte)
{
    switch (lexer->phase) {
    case STRING_BETWEEN:
        if (byte != '\\')
            return start_utf8(lexer, byte);
        lexer->phase = STRING_ESCAPE;
        return true;
    case STRING_UTF8:
        return continue_utf8(lexer, byte);
    case STRING_ESCAPE:
        return read_escape(lexer, byte);
    case STRING_PAIR_BACKSLASH:
        lexer->phase = STRING_PAIR_U;
        return byte == '\\';
    case STRING_PAIR_U:
        lexer->phase = STRING_PAIR_HEX;
        lexer->n_left = 4;
        return byte == 'u';
    default:
        return read_hex(lexer, byte);
    }
}
