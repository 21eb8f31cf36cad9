/* Integer helpers that also work in constant expressions. Arguments may be evaluated twice. */
#pragma once

#define ARRAY_LEN(array) (sizeof(array) / sizeof((array)[0]))
#define CEIL_DIV(a, b) (((a) + (b)-1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))
#ifndef MIN
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#endif
