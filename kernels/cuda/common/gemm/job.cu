/* How a job is cut, and which kernel it takes. */
#include "kernels/cuda/common/gemm/job.cuh"

#include "kernels/cuda/common/gemm/codes.cuh"
#include "kernels/cuda/common/ops.cuh"

static constexpr int MAX_BAND_ROWS = 1024;

/* As many as give a large chip about 32 warps an SM for one row, so long as each has a few tiles. */
int plan_job_cuts(row_kind kind, int n_blocks, int k)
{
    constexpr int FULL_CHIP_WARPS = 4096, MIN_TILES = 2;
    const int n_strips = CEIL_DIV(n_blocks, 2) * TILE_STRIPS, n_tiles = CEIL_DIV(k, WEIGHT_TILE);
    int n_cuts = kind == ROWS_DECODE ? MAX_JOB_CUTS : 1;
    while (n_cuts > 1 && (n_strips * n_cuts > FULL_CHIP_WARPS || n_tiles < n_cuts * MIN_TILES))
        n_cuts /= 2;
    return n_cuts;
}

gemm_job dense_job(const gemm_params &p)
{
    assert(p.n_rows > 0);
    /* A band of rows stays in L2 while all of the weights pass. Bands are about equal, so few tiles are empty. */
    const int band_rows = ROUND_UP(CEIL_DIV(p.n_rows, CEIL_DIV(p.n_rows, MAX_BAND_ROWS)), 128);
    assert(p.in.type == DTYPE_BF16 && p.out.type != DTYPE_FP8);
    assert(p.in.stride % ROW_ALIGN == 0 && p.out.stride % ROW_ALIGN == 0);
    assert(p.epilogue == GEMM_PLAIN || (p.w.n % (2 * WEIGHT_TILE) == 0 && p.out.type == DTYPE_BF16));
    gemm_job job = {};
    job.out = p.out;
    job.in = p.in;
    job.epilogue = p.epilogue;
    job.glu = p.glu;
    job.kind = p.kind;
    job.stacks[0] = {p.w, p.bias, CEIL_DIV(p.w.n, WEIGHT_TILE)};
    job.shared_expert = -1;
    job.n_rows = p.n_rows;
    job.usual_segments = job.max_segments = CEIL_DIV(p.n_rows, band_rows);
    job.usual_segment_rows = job.max_segment_rows = MIN(p.n_rows, band_rows);
    job.n_cuts = plan_job_cuts(p.kind, job.stacks[0].n_blocks, p.w.k);
    return job;
}

/* Split-K reads a row from L2 once for every 32 outputs. With many rows that is its limit, so it is then kept for
 * the jobs whose tiles of 64 x 128 would leave half of the chip idle. */
void run_job(cuda_device &device, const gemm_job &job)
{
    const int n_tiles = job.usual_segments * CEIL_DIV(job.usual_segment_rows, 64) * 2 * count_pairs(job);
    if (job.usual_segment_rows <= 16 || 2 * n_tiles <= device.n_sms)
        run_job_split_k(device, job);
    else
        run_job_data_parallel(device, job);
}

void cuda_widening_gemm(device *base, const gemm_params *params)
{
    run_job(cuda_device::of(base), dense_job(*params));
}
