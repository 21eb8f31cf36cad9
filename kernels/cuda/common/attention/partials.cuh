/* Partial results of attention over some of the keys, their place in a workspace, and how they are merged. */
#pragma once
#include "base/arena.h"
#include "kernels/cuda/common/numbers.cuh"

inline arena arena_over(void *workspace)
{
    return {static_cast<char *>(workspace), 0};
}

template <typename T>
T *arena_array(arena &from, size_t count)
{
    return static_cast<T *>(arena_take(&from, count * sizeof(T)));
}

template <int Count>
struct alignas(MIN(2 * Count, 16)) bf16_vector {
    uint32_t pairs[Count / 2];
};

/* Count columns of a head's partial result. */
template <int Count>
struct partial {
    bf16_vector<Count> output;
    float log_sum;
};

/* Heads' attention over some of their keys: normalised outputs, and log2 of the sums that they were divided
 * by. */
struct partials {
    uint16_t *outputs; /* bf16 [..][head_dim] */
    float *log_sums;

    static partials take(arena &workspace, size_t count, int head_dim)
    {
        return {arena_array<uint16_t>(workspace, count * head_dim), arena_array<float>(workspace, count)};
    }

    template <int D, int Count>
    __device__ partial<Count> at(int64_t entry, int column) const
    {
        return {*reinterpret_cast<const bf16_vector<Count> *>(outputs + entry * D + column), log_sums[entry]};
    }
};

/* A running weighted mean of partial results. Roundings are spelled out: kernels must agree on them. */
template <int Count>
class softmax_merge
{
  public:
    __device__ void add(const partial<Count> &next)
    {
        const float top = fmaxf(peak, next.log_sum);
        const float decay = fast_exp2(peak - top), weight = fast_exp2(next.log_sum - top);
        peak = top;
        sum = fmaf(sum, decay, weight);
#pragma unroll
        for (int i = 0; i < Count / 2; i++) {
            const float2 pair = unpack_bf16(next.output.pairs[i]);
            x[2 * i] = fmaf(pair.x, weight, __fmul_rn(x[2 * i], decay));
            x[2 * i + 1] = fmaf(pair.y, weight, __fmul_rn(x[2 * i + 1], decay));
        }
    }

    /* Adds `count` entries that lie `step` apart, in order, with eight loads in flight. */
    template <int D>
    __device__ void add(const partials &from, int64_t first, int step, int count, int column)
    {
        const partials mine = {from.outputs + first * D + column, from.log_sums + first};
        for (int done = 0; done < count; done += 8) {
            partial<Count> entries[8];
#pragma unroll
            for (int i = 0; i < 8; i++)
                entries[i] = mine.at<D, Count>(min(done + i, count - 1) * step, 0);
#pragma unroll
            for (int i = 0; i < 8; i++) {
                if (done + i < count)
                    add(entries[i]);
            }
        }
    }

    __device__ void mean(float (&out)[Count]) const
    {
#pragma unroll
        for (int i = 0; i < Count; i++)
            out[i] = x[i] * fast_reciprocal(sum);
    }

    __device__ partial<Count> rounded() const
    {
        float values[Count];
        mean(values);
        partial<Count> out;
#pragma unroll
        for (int i = 0; i < Count / 2; i++)
            out.output.pairs[i] = pack_bf16(values[2 * i], values[2 * i + 1]);
        out.log_sum = peak + fast_log2(sum);
        return out;
    }

  private:
    float peak = -INFINITY, sum = 0;
    float x[Count] = {};
};
