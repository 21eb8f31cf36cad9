#pragma once
#include <stdlib.h>
inline int tune(const char *name, int fallback)
{
    const char *text = getenv(name);
    return text ? atoi(text) : fallback;
}
