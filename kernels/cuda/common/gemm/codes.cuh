/* Weights that are narrower than bf16: where 4-bit ones lie, and how all are widened in registers. */
#pragma once
#include <type_traits>

#include "kernels/cuda/common/layout.cuh"
#include "kernels/cuda/common/numbers.cuh"
#include "kernels/cuda/runtime/device.cuh"

/* A warp widens a strip of outputs, one step of inputs at a time. A chunk is two products' worth of inputs. */
constexpr int STRIP_OUTPUTS = 16, STEP_INPUTS = 64, CHUNK_INPUTS = 32;
constexpr int TILE_STRIPS = WEIGHT_TILE / STRIP_OUTPUTS, TILE_STEPS = WEIGHT_TILE / STEP_INPUTS;

/* A 4-bit matrix is tiles of 128 x 128: all those of one block row, in order of k, then the next block row.
 * A tile has its codes, as [strip][chunk][output][16 bytes], and then its scales, as
 * [strip][step][output % 8][output / 8][group of the step]. Groups of 128 have one step's worth for both.
 * A word has 8 consecutive inputs: the even ones in its low half, and the odd ones in its high half. */
template <weight_format Format>
struct code_layout {
    static constexpr bool IS_INT4 = Format == WEIGHTS_INT4_G128 || Format == WEIGHTS_INT4_G32;
    static constexpr int GROUP = Format == WEIGHTS_INT4_G128 ? 128 : Format == WEIGHTS_NVFP4 ? 16 : 32;
    static constexpr int GROUP_BYTES = IS_INT4 ? 4 : 1, STEP_GROUPS = CEIL_DIV(STEP_INPUTS, GROUP);

    static constexpr int STEP_CODE_BYTES = STRIP_OUTPUTS * STEP_INPUTS / 2;
    static constexpr int STEP_SCALE_BYTES = STRIP_OUTPUTS * STEP_GROUPS * GROUP_BYTES;
    static constexpr int TILE_CODE_BYTES = WEIGHT_TILE * WEIGHT_TILE / 2;
    static constexpr int TILE_BYTES = TILE_CODE_BYTES + WEIGHT_TILE * (WEIGHT_TILE / GROUP) * GROUP_BYTES;

    __device__ static int64_t tile_offset(int k, int block, int tile)
    {
        return (int64_t(block) * CEIL_DIV(k, WEIGHT_TILE) + tile) * TILE_BYTES;
    }

    /* Where a strip's step starts within its tile. */
    __device__ static int codes_offset(int strip, int step)
    {
        return (strip * TILE_STEPS + step) * STEP_CODE_BYTES;
    }

    __device__ static int scales_offset(int strip, int step)
    {
        return TILE_CODE_BYTES +
               (GROUP == WEIGHT_TILE ? strip : strip * TILE_STEPS + step) * STEP_SCALE_BYTES;
    }
};

__device__ __forceinline__ uint32_t multiply_bf16(uint32_t a, uint32_t b)
{
    return fma_bf16(a, b, 0x80008000);
}

__host__ __device__ constexpr uint32_t bf16_pair_of_power(int exponent)
{
    return uint32_t(exponent + 127) * 0x00800080;
}

/* Two e4m3 bytes of a word as a pair of bf16, exactly so with the default factor. */
__device__ __forceinline__ uint32_t widen_fp8(uint32_t word, int first_byte, int second_byte,
                                              uint32_t factor = bf16_pair_of_power(120))
{
    return multiply_bf16(fp8_fields_as_bf16<DTYPE_FP8>(word, first_byte, second_byte), factor);
}

/* Weights are widened to this fraction of their values, so that the multiplier of their codes stays finite. For MXFP4
 * that holds up to scales of 2^33, and for FP8 up to 2^39. */
__host__ __device__ constexpr float widened_fraction(weight_format format)
{
    if (format == WEIGHTS_INT4_G128 || format == WEIGHTS_INT4_G32)
        return 0x1p-6F;
    return format == WEIGHTS_NVFP4                            ? 0x1p-8F
           : format == WEIGHTS_MXFP4 || format == WEIGHTS_FP8 ? 0x1p-32F
                                                              : 1;
}

/* What widens the 4-bit codes of one group. */
template <weight_format Format>
struct code_group {
    uint32_t term; /* A pair of bf16: INT4's addend, or the multiplier of the others. */
    float scale;   /* INT4 only, whose product with a code would not be exact in bf16. */

    __device__ __forceinline__ uint32_t pair(uint32_t word, int index) const
    {
        const int shift = index % 2 * 4;
        const uint32_t codes = word >> index / 2 * 8 & 0x000f000fU << shift;
        if constexpr (code_layout<Format>::IS_INT4) /* As bf16, the integer i below 256 is i * 2^-133. */
            return fma_bf16(codes, bf16_pair_of_power(127 - shift), term);
        /* The product has two copies of each code: one gives the sign, and one the rest, 2^126 times too small. */
        const uint32_t copies = codes * (0x1040U >> shift);
        return multiply_bf16(copies & 0x81c081c0, term);
    }
};

/* A lane's scales for one step of a strip. Its outputs are lane / 4 and, in the second half, lane / 4 + 8. */
template <weight_format Format>
struct step_scales {
    using layout = code_layout<Format>;
    static constexpr int LANE_BYTES = layout::STEP_SCALE_BYTES / 8;

    struct alignas(LANE_BYTES) {
        uint32_t words[LANE_BYTES / 4];
    } stored;

    __device__ __forceinline__ void read(const uint8_t *shared)
    {
        stored = reinterpret_cast<const decltype(stored) *>(shared)[lane_index() / 4];
    }

    /* The group of an input of the step. Only NVFP4 allows one that differs between lanes. */
    __device__ __forceinline__ code_group<Format> group(int half, int input) const
    {
        const int index = input / layout::GROUP;
        if constexpr (layout::IS_INT4) {
            const uint32_t word = stored.words[half * layout::STEP_GROUPS + index];
            return {multiply_bf16((word & INT4_ZERO_MASK) * 0x00010001, bf16_pair_of_power(127) | 0x80008000),
                    __uint_as_float(word & ~INT4_ZERO_MASK)};
        } else if constexpr (Format == WEIGHTS_NVFP4) {
            return {multiply_bf16(widen_fp8(stored.words[half], index, index), bf16_pair_of_power(126 - 8)),
                    1};
        } else {
            const uint32_t exponent = select_bytes(stored.words[0], 0x4440 + 2 * half + index);
            return {min(exponent + 126 - 32, 255U) * 0x00800080, 1};
        }
    }
};

/* Calls work(std::integral_constant) with a 4-bit format. */
template <typename Work>
void with_4bit_format(weight_format format, Work work)
{
    assert(is_4bit(format));
    if (format == WEIGHTS_INT4_G128)
        work(std::integral_constant<weight_format, WEIGHTS_INT4_G128>());
    else if (format == WEIGHTS_INT4_G32)
        work(std::integral_constant<weight_format, WEIGHTS_INT4_G32>());
    else if (format == WEIGHTS_NVFP4)
        work(std::integral_constant<weight_format, WEIGHTS_NVFP4>());
    else
        work(std::integral_constant<weight_format, WEIGHTS_MXFP4>());
}

/* pack() to a 4-bit format, for a source of so many tiles across and down. */
void pack_4bit(cuda_device &device, const pack_params &p, dim3 tiles);
