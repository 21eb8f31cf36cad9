/* The GEMM's checked entry point. */
#include "kernels/cuda/gemm/gemm.cuh"

void cuda_gemm(device *base, const gemm_params *params)
{
    const gemm_params &p = *params;
    assert(p.n_rows > 0 && p.in.type == p.w.type && (p.w.type == DTYPE_FP8 || p.w.type == DTYPE_BF16));
    assert(p.in.stride % SCALE_GROUP == 0 && p.out.stride % SCALE_GROUP == 0);
    if (p.epilogue == GEMM_SWIGLU)
        assert(p.w.n % (2 * SCALE_GROUP) == 0 && p.out.type == p.in.type && !p.bias);
    else
        assert(p.out.type != DTYPE_FP8);

    if (p.kind == ROWS_DECODE)
        gemm_split_k(cuda_device::of(base), p);
    else
        gemm_data_parallel(cuda_device::of(base), p);
}
