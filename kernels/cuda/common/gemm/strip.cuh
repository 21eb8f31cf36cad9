/* One warp's strip of weights, on its way from global memory into mma.sync. Weights are the instruction's 16 rows,
 * and tokens its 8 columns.
 *
 * A product does not care in which order it takes its inputs, if both operands agree. Here lane 4g + c takes inputs
 * 8c to 8c + 7 of each chunk: one word of 4-bit codes, and one 16-byte vector of a token. */
#pragma once
#include "kernels/cuda/common/gemm/codes.cuh"
#include "kernels/cuda/hw/async.cuh"
#include "kernels/cuda/hw/mma.cuh"

constexpr int STEP_CHUNKS = STEP_INPUTS / CHUNK_INPUTS;

/* One step of a strip, as the left operands of four products. */
template <weight_format Format>
struct strip_operands {
    /* Scales that bf16 cannot take in are applied in fp32, to the sum of a span of chunks. */
    static constexpr bool IS_SCALED = Format == WEIGHTS_INT4_G128 || Format == WEIGHTS_INT4_G32;
    static constexpr int SPAN = IS_SCALED && Format != WEIGHTS_INT4_G32 ? STEP_CHUNKS : 1;

    uint32_t fragments[STEP_CHUNKS][2][4];
    float scales[STEP_CHUNKS][2];

    /* pair(i) gives the lane's inputs 2i and 2i + 1 of the chunk, for one half of the outputs. */
    template <typename Pair>
    __device__ __forceinline__ void set(int chunk, int half, float scale, Pair pair)
    {
        scales[chunk][half] = scale;
#pragma unroll
        for (int i = 0; i < 4; i++)
            fragments[chunk][i / 2][i % 2 * 2 + half] = pair(i);
    }

    /* Adds the span that starts at this chunk to a fragment. x has the inputs of its chunks. */
    __device__ __forceinline__ void multiply(float *total, int first_chunk, const uint4 *x) const
    {
        float partial[4] = {};
        float *sums = IS_SCALED ? partial : total;
#pragma unroll
        for (int i = 0; i < SPAN; i++) {
            mma_bf16(sums, fragments[first_chunk + i][0], x[i].x, x[i].y);
            mma_bf16(sums, fragments[first_chunk + i][1], x[i].z, x[i].w);
        }
#pragma unroll
        for (int i = 0; IS_SCALED && i < 4; i++)
            total[i] = fmaf(partial[i], scales[first_chunk][i / 2], total[i]);
    }
};

/* The same strip of a pair of block rows. Each format has
 *   slot            one step of both in shared memory, which only this warp touches
 *   load()          starts filling a slot, perhaps without its scales
 *   read_scales()   reads those of block b from one that has landed, after a __syncwarp()
 *   widen()         then reads that block's codes
 *   STEP_SCALES     whether a tile's second step has other scales than its first
 * This is the version for 4-bit codes, in which each half of the warp loads the scales of one block. */
template <weight_format Format>
struct strip_source {
    using layout = code_layout<Format>;
    using block_scales = step_scales<Format>;
    static constexpr bool STEP_SCALES = layout::GROUP < WEIGHT_TILE;

    struct alignas(16) slot {
        uint8_t codes[2][layout::STEP_CODE_BYTES], scales[2][layout::STEP_SCALE_BYTES];
    };
    const uint8_t *codes, *scales;
    unsigned second_offset;

    __device__ strip_source(const weights &w, const int (&blocks)[2], int strip)
        : second_offset(unsigned(layout::tile_offset(w.k, blocks[1] - blocks[0], 0)))
    {
        const uint8_t *first = static_cast<const uint8_t *>(w.data) + layout::tile_offset(w.k, blocks[0], 0);
        const unsigned lane = lane_index();
        codes = first + (layout::codes_offset(strip, 0) + lane * 16);
        scales = first + (layout::scales_offset(strip, 0) + lane / 16 * second_offset + lane % 16 * 16);
    }

    __device__ __forceinline__ void load(slot &to, unsigned step, bool with_scales) const
    {
        const unsigned tile_offset = step / TILE_STEPS * layout::TILE_BYTES, lane = lane_index();
        const int within = int(step % TILE_STEPS);
#pragma unroll
        for (unsigned b = 0; b < 2; b++)
            async_load(to.codes[b] + lane * 16,
                       codes + (tile_offset + b * second_offset) + layout::codes_offset(0, within));
        if (with_scales && lane % 16 * 16 < layout::STEP_SCALE_BYTES)
            async_load(to.scales[lane / 16] + lane % 16 * 16,
                       scales + tile_offset + (layout::scales_offset(0, within) - layout::TILE_CODE_BYTES));
    }

    __device__ __forceinline__ static block_scales read_scales(const slot &from, int b)
    {
        block_scales stored;
        stored.read(from.scales[b]);
        return stored;
    }

    __device__ __forceinline__ static void widen(strip_operands<Format> &operands, const slot &from, int b,
                                                 const block_scales &stored)
    {
        uint32_t words[4];
        load_matrices(words, from.codes[b] + lane_index() * 16);
        const int lane_input = layout::GROUP < CHUNK_INPUTS ? lane_index() % 4 * 8 : 0;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const code_group<Format> group = stored.group(i % 2, i / 2 * CHUNK_INPUTS + lane_input);
            operands.set(i / 2, i % 2, group.scale, [&](int index) { return group.pair(words[i], index); });
        }
    }
};

/* A step of 16-bit values in shared memory. Eight lanes read one chunk of two rows, so odd rows have theirs swapped. */
struct step_row {
    uint4 vectors[STEP_INPUTS / 8];

    __device__ static int place(int row, int vector)
    {
        return vector ^ row % 2 * 4;
    }

    /* For a row whose number is odd exactly if lane / 4 is. */
    __device__ uint4 of_lane(int chunk) const
    {
        return vectors[place(lane_index() / 4, 4 * chunk + lane_index() % 4)];
    }
};

/* A step is 16 rows of a panel. */
template <>
struct strip_source<WEIGHTS_BF16> {
    struct block_scales {
    };
    static constexpr bool STEP_SCALES = false;

    struct slot {
        step_row rows[2][STRIP_OUTPUTS];
    };
    const uint8_t *first;
    unsigned second_offset;

    __device__ strip_source(const weights &w, const int (&blocks)[2], int strip)
        : first(static_cast<const uint8_t *>(w.data) +
                weight_offset(w.k, 2, blocks[0] * WEIGHT_TILE + strip * STRIP_OUTPUTS, 0) +
                lane_index() * 16),
          second_offset((blocks[1] - blocks[0]) * weight_panels_per_row(w.k, 2) * WEIGHT_PANEL_BYTES)
    {
    }

    __device__ __forceinline__ void load(slot &to, unsigned step, bool) const
    {
        const int lane = lane_index();
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int b = i / 4, first_row = i % 4 * 4, row = first_row + lane / 8;
            async_load(&to.rows[b][row].vectors[step_row::place(row, lane % 8 ^ row % 8)],
                       first + (step * WEIGHT_PANEL_BYTES + b * second_offset) + first_row * PANEL_ROW_BYTES);
        }
    }

    __device__ static block_scales read_scales(const slot &, int)
    {
        return {};
    }

    __device__ __forceinline__ static void widen(strip_operands<WEIGHTS_BF16> &operands, const slot &from,
                                                 int b, block_scales)
    {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const uint4 vector = from.rows[b][i % 2 * 8 + lane_index() / 4].of_lane(i / 2);
            const uint32_t pairs[] = {vector.x, vector.y, vector.z, vector.w};
            /* A fragment's registers must be neighbours. The product by 1 moves each there once, where the
             * compiler would copy it for every use. */
            operands.set(i / 2, i % 2, 1,
                         [&](int index) { return multiply_bf16(pairs[index], bf16_pair_of_power(0)); });
        }
    }
};

/* A step is half of each of 16 rows of a panel. A weight takes in its scale, and both are rounded to bf16. */
template <>
struct strip_source<WEIGHTS_FP8> {
    using block_scales = uint32_t; /* A factor for widen_fp8(). */
    static constexpr bool STEP_SCALES = false;

    /* A copy whose ends are aligned differently reads each sector twice. */
    struct alignas(STEP_INPUTS) slot {
        uint8_t codes[2][STRIP_OUTPUTS * STEP_INPUTS];
        float scales[2];
    };
    const uint8_t *first;
    const float *scales;
    unsigned second_offset;

    /* Half a warp reads one chunk of four outputs, so the last two have theirs swapped. */
    __device__ static int offset(int output, int input)
    {
        return output * STEP_INPUTS + (input ^ output / 2 % 2 * CHUNK_INPUTS);
    }

    __device__ strip_source(const weights &w, const int (&blocks)[2], int strip)
        : first(static_cast<const uint8_t *>(w.data) +
                weight_offset(w.k, 1, blocks[0] * WEIGHT_TILE + strip * STRIP_OUTPUTS, 0)),
          scales(w.scales + int64_t(lane_index() ? blocks[1] : blocks[0]) * CEIL_DIV(w.k, FP8_BLOCK)),
          second_offset((blocks[1] - blocks[0]) * weight_panels_per_row(w.k, 1) * WEIGHT_PANEL_BYTES)
    {
    }

    __device__ __forceinline__ void load(slot &to, unsigned step, bool with_scales) const
    {
        const int lane = lane_index(), vector = lane % 4 ^ lane / 4 % 4;
        const unsigned at = step / TILE_STEPS * WEIGHT_PANEL_BYTES +
                            panel_offset(lane / 4, int(step % TILE_STEPS) * STEP_INPUTS + vector * 16);
#pragma unroll
        for (int i = 0; i < 4; i++)
            async_load_line(to.codes[i / 2] + offset(i % 2 * 8 + lane / 4, vector * 16),
                            first + (at + i / 2 * second_offset) + i % 2 * 8 * PANEL_ROW_BYTES);
        if (with_scales && lane < 2)
            async_load_float(&to.scales[lane], scales + step / TILE_STEPS);
    }

    __device__ __forceinline__ static block_scales read_scales(const slot &from, int b)
    {
        const float scale = from.scales[b] * (0x1p120F * widened_fraction(WEIGHTS_FP8));
        return pack_bf16(scale, scale);
    }

    __device__ __forceinline__ static void widen(strip_operands<WEIGHTS_FP8> &operands, const slot &from,
                                                 int b, block_scales factor)
    {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const uint2 codes = *reinterpret_cast<const uint2 *>(
                from.codes[b] +
                offset(i % 2 * 8 + lane_index() / 4, i / 2 * CHUNK_INPUTS + lane_index() % 4 * 8));
            operands.set(i / 2, i % 2, 1, [&](int index) {
                return widen_fp8(index < 2 ? codes.x : codes.y, index % 2 * 2, index % 2 * 2 + 1, factor);
            });
        }
    }
};

/* Eight inputs of a row, from the `first` on, in the order of a block row of reordered weights. Zeros past k. */
__device__ __forceinline__ uint4 gather_inputs(const uint16_t *row, const weights &w, int block, int first)
{
    const uint16_t *order = w.input_orders + int64_t(block) * w.k + first;
    uint32_t pairs[4] = {};
#pragma unroll
    for (int i = 0; i < 8; i++)
        pairs[i / 2] |= uint32_t(first + i < w.k ? row[__ldg(order + i)] : 0) << i % 2 * 16;
    return make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
}

/* Calls work(format, is_reordered), both as std::integral_constant. */
template <typename Work>
void with_format(const weights &w, Work work)
{
    if (w.format == WEIGHTS_BF16)
        return work(std::integral_constant<weight_format, WEIGHTS_BF16>(), std::false_type());
    if (w.format == WEIGHTS_FP8)
        return work(std::integral_constant<weight_format, WEIGHTS_FP8>(), std::false_type());
    with_4bit_format(w.format, [&](auto format) {
        if constexpr (code_layout<format>::IS_INT4) {
            if (w.input_orders)
                return work(format, std::true_type());
        }
        work(format, std::false_type());
    });
}
