/* Single instructions on numbers. A pair holds its first value in the low bits; rounding is to nearest even.
 */
#pragma once
#include "kernels/cuda/hw/launch.cuh"
#include "kernels/numeric.h"

__device__ __forceinline__ uint32_t pack_bf16(float first, float second)
{
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

__device__ __forceinline__ uint32_t pack_f16(float first, float second)
{
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

/* e4m3fn, saturating. */
__device__ __forceinline__ uint16_t pack_fp8(float first, float second)
{
#if __CUDA_ARCH__ >= 890
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
    return pair;
#else
    return uint16_t(fp8_from_float(first) | fp8_from_float(second) << 8);
#endif
}

/* a * b + c on pairs of bf16, rounded once. Subnormals count in full. */
__device__ __forceinline__ uint32_t fma_bf16(uint32_t a, uint32_t b, uint32_t c)
{
    uint32_t pair;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    return pair;
}

/* Nibble i of `selectors` names the byte of `word` that becomes byte i. Adding 8 gives that byte's sign, eight
 * times over. */
__device__ __forceinline__ uint32_t select_bytes(uint32_t word, uint32_t selectors)
{
    uint32_t bytes;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(bytes) : "r"(word), "r"(selectors));
    return bytes;
}

/* Whatever a register holds, for a part of an operand whose results nobody reads. A zero would cost an instruction. */
__device__ __forceinline__ uint32_t any_word()
{
    uint32_t word;
    asm volatile("" : "=r"(word));
    return word;
}

__device__ __forceinline__ float fast_exp2(float x)
{
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

__device__ __forceinline__ float fast_log2(float x)
{
    float y;
    asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

__device__ __forceinline__ float fast_reciprocal(float x)
{
    float y;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

/* Within 2^-11 of its value. */
__device__ __forceinline__ float fast_tanh(float x)
{
    float y;
    asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}
