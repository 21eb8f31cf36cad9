/* clock: time that never jumps, on CLOCK_MONOTONIC as libuv's is. Any thread. */
#pragma once
#include <stdint.h>
#include <time.h>

enum { NS_PER_S = 1000000000 };

static inline int64_t clock_now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * NS_PER_S + now.tv_nsec;
}

static inline double clock_now_s(void)
{
    return (double)clock_now_ns() / NS_PER_S;
}
