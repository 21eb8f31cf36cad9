/* How every kernel set cuts up decode attention, and how the pieces become the output.
 * A row's pages are cut into splits, and its splits into at most 8 runs, by their number alone. A split gives a
 * partial result, a run is the merge of its splits, and the output that of the runs. A decode row shares no blocks,
 * so FSA's order is just one block to a split. */
#pragma once
#include "kernels/cuda/common/attention/partials.cuh"
#include "kernels/cuda/common/attention/work.cuh"
#include "kernels/cuda/runtime/device.cuh"

constexpr int MAX_RUNS = 8, MIN_RUN_SPLITS = 4;
constexpr int FULL_CHIP_ITEMS = 256; /* About as many as a large chip has blocks. */
constexpr int SHORT_ROW_PAGES = SHORT_DECODE_LEN / PAGE_TOKENS, SHORT_ROW_SPLITS = 8;

__host__ __device__ inline int most_splits(sparse_order order, int n_chosen)
{
    return order == SPARSE_ORDER_FSA ? MAX(64, 2 * n_chosen) : 64;
}

/* Whether there are so many rows that their splits alone fill the chip. */
__host__ __device__ inline bool has_many_rows(const attend_params &p)
{
    return p.batch.n_rows * p.cache.n_kv_heads >= 32;
}

/* The pages that a row reads: the chosen ones, the first ones, and a run that ends with its own. */
struct row_plan {
    int position, n_chosen, n_first, n_pages;
    int first_key = 0; /* The keys before this one lie behind the window. */
    int split_pages, n_splits, run_splits, n_runs;
    bool by_runs; /* An item of work, and so a partial result in memory, is a run and not a split. */

    __device__ row_plan(const attend_params &p, int row) : position(p.batch.positions[row])
    {
        const bool sparse = position >= p.sparsity.first_sparse;
        n_chosen = sparse ? p.sparsity.n_chosen : 0;
        n_first = sparse ? p.sparsity.init_blocks : 0;
        n_pages = n_chosen + n_first + (sparse ? p.sparsity.local_blocks : position / PAGE_TOKENS) + 1;
        if (p.window) {
            first_key = max(position - p.window + 1, 0);
            n_pages -= first_key / PAGE_TOKENS;
        }
        /* Short splits spread one sequence over the chip; long ones keep the partial results small. */
        if (sparse && p.order == SPARSE_ORDER_FSA)
            split_pages = CEIL_DIV(n_pages, most_splits(p.order, n_chosen));
        else if (n_pages <= SHORT_ROW_PAGES)
            split_pages = max(2, CEIL_DIV(n_pages, SHORT_ROW_SPLITS));
        else
            split_pages = max(3, CEIL_DIV(n_pages, 64));
        n_splits = CEIL_DIV(n_pages, split_pages);
        run_splits = max(MIN_RUN_SPLITS, CEIL_DIV(n_splits, MAX_RUNS));
        n_runs = CEIL_DIV(n_splits, run_splits);
        by_runs = p.batch.n_rows * p.cache.n_kv_heads * n_runs >= FULL_CHIP_ITEMS && n_pages <= 256;
    }

    __device__ int item_pages() const
    {
        return by_runs ? run_splits * split_pages : split_pages;
    }

    __device__ int block(int index, const int32_t *chosen) const
    {
        if (index < n_chosen)
            return chosen[index];
        return index < n_chosen + n_first ? index - n_chosen : position / PAGE_TOKENS - (n_pages - 1 - index);
    }
};

/* Pages [begin, end) of a row's plan, for n_rows rows from that one on. */
struct decode_item {
    row_plan plan;
    int row, n_rows, kv_head, index, begin, end;

    __device__ decode_item(const attend_params &p, int of_row, int of_kv_head, int item_index,
                           int n_packed = 1)
        : plan(p, of_row), row(of_row), n_rows(n_packed), kv_head(of_kv_head), index(item_index),
          begin(index * plan.item_pages()), end(min(begin + plan.item_pages(), plan.n_pages))
    {
    }
};

/* The index of a group's first head in the partial results: [n_rows][n_kv_heads][most_splits][group]. */
__device__ __forceinline__ int64_t first_entry(const attend_params &p, int row, int kv_head, int item)
{
    return (int64_t(row * p.cache.n_kv_heads + kv_head) * most_splits(p.order, p.sparsity.n_chosen) + item) *
           (p.n_heads / p.cache.n_kv_heads);
}

/* With Packed, the rows of a decode_run share items, as many as have MAX_GQA_GROUP heads. They must have one plan. */
template <bool Packed = false, typename Visit>
__device__ __forceinline__ void for_each_item(const attend_params &p, const Visit &visit)
{
    const int n_kv_heads = p.cache.n_kv_heads;
    const auto rows_led_by = [&](int row) {
        if (!Packed)
            return 1;
        const int most = MAX_GQA_GROUP * n_kv_heads / p.n_heads, place = row - p.batch.runs[row].first_row;
        return place % most == 0 ? min(most, p.batch.runs[row].n_rows - place) : 0;
    };
    const auto count = [&](int row) {
        const row_plan plan(p, row);
        return rows_led_by(row) > 0 ? (plan.by_runs ? plan.n_runs : plan.n_splits) * n_kv_heads : 0;
    };
    work_cursor work;
    for (int item = int(blockIdx.x); work.seek(item, p.batch.n_rows, count); item += int(gridDim.x))
        visit(decode_item(p, work.seq, work.index % n_kv_heads, work.index / n_kv_heads,
                          rows_led_by(work.seq)));
}

__device__ __forceinline__ uint4 load_gates(const attend_params &p, int row, int column, bool valid)
{
    return p.gates.data && valid
               ? *reinterpret_cast<const uint4 *>(element_at<uint16_t>(p.gates, row, column))
               : uint4{};
}

/* The whole warp calls it, each 16 lanes with one group of 128 columns. A sink is a last run, of zeros. */
template <int D>
__device__ __forceinline__ void store_output(const attend_params &p, int row, int column,
                                             softmax_merge<8> runs, uint4 gates, bool valid)
{
    if (p.sinks && valid)
        runs.add({{}, __fmul_rn(p.sinks[column / D], LOG2_E)});
    float x[8];
    runs.mean(x);
    if (p.gates.data)
        apply_gates(x, gates);
    store_activations(p.out, row, column, x, valid);
}

size_t splits_workspace_bytes(const attention_limits &limits);

/* The partial results in p.workspace, which first_entry() indexes. */
partials take_splits(const attend_params &p);

/* No batch of this size has more items. */
inline int most_decode_items(const attend_params &p)
{
    return p.batch.n_rows * p.cache.n_kv_heads *
           MIN(most_splits(p.order, p.sparsity.n_chosen), CEIL_DIV(p.batch.max_len, PAGE_TOKENS));
}

/* From a partial result for each item to p.out, with the sinks and the gates. */
void merge_splits(cuda_device &device, const attend_params &p, const partials &splits);
