/* Stepping through text that is known to be valid UTF-8. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <utf8proc.h>

static inline size_t character_size(char lead)
{
    uint8_t byte = (uint8_t)lead;
    return 1 + (byte >= 0xc0) + (byte >= 0xe0) + (byte >= 0xf0);
}

static inline int32_t character_at(const char *text)
{
    int32_t c;
    utf8proc_iterate((const uint8_t *)text, (utf8proc_ssize_t)character_size(*text), &c);
    return c;
}

static inline size_t characters_count(const char *text, size_t size_bytes)
{
    size_t n = 0;
    for (size_t i = 0; i < size_bytes; i++)
        n += (text[i] & 0xc0) != 0x80;
    return n;
}

/* Where the character that ends at `offset` starts. */
static inline size_t character_before(const char *text, size_t offset)
{
    do
        offset--;
    while ((text[offset] & 0xc0) == 0x80);
    return offset;
}
