#pragma once
#include <stdlib.h>
inline int tune(const char *name, int fallback)
{
    const char *text = getenv(name);
    return text ? atoi(text) : fallback;
}
#ifdef __CUDACC__
inline unsigned long long *trace_slot()
{
    static int n;
    const char *text = getenv("TRACE");
    return text ? reinterpret_cast<unsigned long long *>(atoll(text)) + size_t(n++ % 512) * 1024 * 8 : nullptr;
}
__device__ __forceinline__ void trace(unsigned long long *to, int i)
{
    if (!to) return;
    unsigned long long t; unsigned sm;
    asm volatile("mov.u64 %0, %globaltimer;" : "=l"(t)::"memory");
    asm volatile("mov.u32 %0, %smid;" : "=r"(sm));
    to[(blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z)) * 8 + i] = i == 7 ? sm : t;
}
#else
inline unsigned long long *trace_slot() { return nullptr; }
inline void trace(unsigned long long *, int) {}
#endif
