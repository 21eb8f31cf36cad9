/* The parts of attend(), and the partial results that pass between them. */
#pragma once
#include "kernels/cuda/attention/fragments.cuh"
#include "kernels/cuda/attention/work.cuh"
#include "kernels/cuda/ops.cuh"

/* Hands out a workspace in aligned pieces. Over NULL it only measures. */
class workspace_cutter
{
  public:
    size_t size_bytes = 0;

    explicit workspace_cutter(void *workspace) : base(reinterpret_cast<uintptr_t>(workspace))
    {
    }

    template <typename T>
    T *take(size_t count)
    {
        const uintptr_t piece = base + size_bytes;
        size_bytes += ROUND_UP(count * sizeof(T), 256);
        return reinterpret_cast<T *>(piece);
    }

  private:
    uintptr_t base;
};

/* Heads' attention over some of their keys: normalised outputs, and log2 of the sums that they were divided
 * by. */
struct partials {
    uint16_t *outputs; /* bf16 [..][head_dim] */
    float *log_sums;

    static partials take(workspace_cutter &workspace, size_t count, int head_dim)
    {
        return {workspace.take<uint16_t>(count * head_dim), workspace.take<float>(count)};
    }
};

/* Eight columns of a weighted mean of partial results. */
struct blend {
    float peak = -1e30F, sum = 0; /* Finite, so that a blend of nothing has weight 0 and not NaN. */
    float x[8] = {};

    __device__ void raise_peak(float top)
    {
        const float decay = fast_exp2(peak - top);
        peak = top;
        sum *= decay;
#pragma unroll
        for (float &value : x)
            value *= decay;
    }

    /* Adds `count` entries that lie `step` apart, in order, with eight loads in flight. */
    template <int D>
    __device__ void add(const partials &from, int64_t first, int step, int count, int column)
    {
        for (int done = 0; done < count; done += 8) {
            float log_sums[8], top = peak;
            uint4 vectors[8];
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const int64_t entry = first + int64_t(done + i) * step;
                const bool exists = done + i < count;
                log_sums[i] = exists ? from.log_sums[entry] : -INFINITY;
                vectors[i] = exists
                                 ? __ldcs(reinterpret_cast<const uint4 *>(from.outputs + entry * D + column))
                                 : make_uint4(0, 0, 0, 0);
            }
#pragma unroll
            for (const float log_sum : log_sums)
                top = fmaxf(top, log_sum);
            raise_peak(top);
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const float weight = fast_exp2(log_sums[i] - top);
                float values[8];
                unpack_bf16(values, vectors[i]);
                sum += weight;
#pragma unroll
                for (int e = 0; e < 8; e++)
                    x[e] = fmaf(values[e], weight, x[e]);
            }
        }
    }

    __device__ void normalise()
    {
        const float factor = fast_reciprocal(sum);
#pragma unroll
        for (float &value : x)
            value *= factor;
    }
};

/* In all of these, a dense call has first_sparse = INT32_MAX. */

void attend_decode(cuda_device &device, const attend_params &p);
size_t attend_decode_workspace_bytes(const attention_limits &limits);

/* The chosen blocks of the sparse rows at positions [from, to), into out [n_rows][n_heads]. */
void attend_chosen_by_query(cuda_device &device, const attend_params &p, const partials &out, int from,
                            int to);
void attend_chosen_by_block(cuda_device &device, const attend_params &p, const partials &out, int from,
                            void *workspace);
size_t attend_chosen_by_block_workspace_bytes(const attention_limits &limits);

/* Everything else that prefill rows see, on top of `chosen` for the sparse ones. FP8 out needs heads of 128.
 */
void attend_prefill(cuda_device &device, const attend_params &p, const partials &chosen);

void score_prefill(cuda_device &device, const score_blocks_params &p);
void score_decode(cuda_device &device, const score_blocks_params &p);
size_t score_decode_workspace_bytes(const attention_limits &limits);
