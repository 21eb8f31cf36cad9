/* A range of bytes within a text. */
#pragma once
#include <stddef.h>

/* From start up to, not including, end. Lists of spans are sorted and disjoint. */
struct text_span {
    size_t start, end;
};
