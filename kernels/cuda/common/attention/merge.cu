/* The last kernel of decode attention: it merges a row's partial results in the order of decode_plan.cuh.
 * Grid:  (groups of 128 columns, row).
 * Check: tests/kernels, attend/. */
#include "kernels/cuda/common/attention/decode_plan.cuh"
#include "kernels/cuda/common/head_dim.cuh"

namespace
{

constexpr int MERGE_THREADS = 16 * MAX_RUNS, MAX_FEW_ROW_BLOCKS = 512;

/* A team of 16 threads makes 128 columns of a row. With many rows it does so alone. Otherwise the block's
 * eight teams merge a run each, and the first one goes on. */
template <int D, bool ManyRows>
__global__ void __launch_bounds__(MERGE_THREADS)
    merge_kernel(const __grid_constant__ attend_params p, const partials in)
{
    const int row = int(blockIdx.y), team = int(threadIdx.x) / 16, member = int(threadIdx.x) % 16;
    const int column =
        (ManyRows ? int(blockIdx.x) * MAX_RUNS + team : int(blockIdx.x)) * FP8_BLOCK + member * 8;
    const int group = p.n_heads / p.cache.n_kv_heads, head = min(column / D, p.n_heads - 1);
    grid_release();
    const row_plan plan(p, row);
    const int64_t entry = first_entry(p, row, head / group, 0) + head % group;
    const auto merge_run = [&](int run) {
        const int first = run * plan.run_splits;
        softmax_merge<8> splits;
        splits.add<D>(in, entry + first * group, group, min(plan.run_splits, plan.n_splits - first),
                      column % D);
        return splits.rounded();
    };
    const bool stores = (ManyRows || team == 0) && column < p.n_heads * D;

    uint4 gates = {};
    softmax_merge<8> runs;
    if constexpr (ManyRows) {
        grid_wait();
        gates = load_gates(p, row, column, stores);
        if (plan.by_runs)
            runs.add<D>(in, entry, group, plan.n_runs, column % D);
        for (int run = 0; !plan.by_runs && run < plan.n_runs; run++)
            runs.add(merge_run(run));
    } else {
        auto &shared = shared_memory<partial<8>[MAX_RUNS][16]>();
        /* The wait is inside the branch, or the compiler puts the plan's divisions after it. */
        if (team < plan.n_runs) {
            grid_wait();
            gates = load_gates(p, row, column, stores);
            shared[team][member] =
                plan.by_runs ? in.at<D, 8>(entry + team * group, column % D) : merge_run(team);
        }
        __syncthreads();
        if (threadIdx.x >= 32)
            return;
#pragma unroll
        for (int run = 0; run < MAX_RUNS; run++) {
            if (run < plan.n_runs)
                runs.add(shared[run][member]);
        }
    }
    store_output<D>(p, row, column, runs, gates, stores);
}

} // namespace

size_t splits_workspace_bytes(const attention_limits &limits)
{
    arena memory = {};
    partials::take(
        memory, size_t(limits.max_decode_rows) * limits.n_heads * most_splits(limits.order, limits.n_chosen),
        limits.head_dim);
    return memory.used_bytes;
}

partials take_splits(const attend_params &p)
{
    arena memory = arena_over(p.workspace);
    return partials::take(memory,
                          size_t(p.batch.n_rows) * p.n_heads * most_splits(p.order, p.sparsity.n_chosen),
                          p.cache.head_dim);
}

void merge_splits(cuda_device &device, const attend_params &p, const partials &splits)
{
    const int n_rows = p.batch.n_rows, n_groups = CEIL_DIV(p.n_heads * p.cache.head_dim, FP8_BLOCK);
    with_head_dim<DENSE_HEAD_DIMS>(p.cache.head_dim, [&](auto dim) {
        if (has_many_rows(p) && n_rows * n_groups > MAX_FEW_ROW_BLOCKS)
            device.launch<merge_kernel<dim, true>>(
                {dim3(CEIL_DIV(n_groups, MAX_RUNS), n_rows), MERGE_THREADS}, p, splits);
        else
            device.launch<merge_kernel<dim, false>>(
                {dim3(n_groups, n_rows), MERGE_THREADS, sizeof(partial<8>[MAX_RUNS][16])}, p, splits);
    });
}
