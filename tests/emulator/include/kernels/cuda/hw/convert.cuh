/* The host's kernels/cuda/hw/convert.cuh. */
#pragma once
#include "kernels/cuda/hw/launch.cuh"
#include "kernels/numeric.h"

inline uint32_t pack_bf16(float first, float second)
{
    return bf16_from_float(first) | uint32_t(bf16_from_float(second)) << 16;
}

inline uint32_t pack_f16(float first, float second)
{
    return f16_from_float(first) | uint32_t(f16_from_float(second)) << 16;
}

inline uint16_t pack_fp8(float first, float second)
{
    return uint16_t(fp8_from_float(first) | fp8_from_float(second) << 8);
}

inline uint32_t fma_bf16(uint32_t a, uint32_t b, uint32_t c)
{
    const auto half = [&](int shift) {
        return fmaf(bf16_to_float(uint16_t(a >> shift)), bf16_to_float(uint16_t(b >> shift)),
                    bf16_to_float(uint16_t(c >> shift)));
    };
    return pack_bf16(half(0), half(16));
}

inline uint32_t select_bytes(uint32_t word, uint32_t selectors)
{
    uint32_t bytes = 0;
    for (int i = 0; i < 4; i++, selectors >>= 4) {
        const auto byte = uint8_t(uint64_t(word) >> 8 * (selectors & 7));
        bytes |= uint32_t(selectors & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
    }
    return bytes;
}

inline uint32_t any_word()
{
    return UINT32_MAX; /* A pair of NaN. */
}

namespace emulator
{
inline float flush_to_zero(float x)
{
    return fabsf(x) < 0x1p-126F ? copysignf(0, x) : x;
}
} // namespace emulator

inline float fast_exp2(float x)
{
    return emulator::flush_to_zero(exp2f(x));
}

inline float fast_log2(float x)
{
    return log2f(emulator::flush_to_zero(x));
}

inline float fast_reciprocal(float x)
{
    return emulator::flush_to_zero(1 / emulator::flush_to_zero(x));
}

inline float fast_tanh(float x)
{
    return tanhf(x);
}
