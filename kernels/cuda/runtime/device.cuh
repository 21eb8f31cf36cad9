/* The CUDA device's state, which every kernel set launches through. */
#pragma once
#include <assert.h>

#include "kernels/cuda/hw/launch.cuh"
#include "kernels/device.h"

/* The least that a card since Ampere gives a block. The sm80 set and common/ keep within it. */
constexpr int SM80_SHARED_BYTES = 99 * 1024;

/* Two blocks of this size do not fit one SM of a Hopper card. A kernel that starts early would otherwise be heaped on
 * the SMs that the kernel ahead has left free, and a GEMM then reads its weights up to a fifth slower. */
constexpr int UNSHARED_SM_BYTES = 114 * 1024;

struct cuda_device {
    device base;
    cudaStream_t stream;
    cudaError_t failure; /* The first one. */
    int index;
    int n_sms;
    cuda_kernels kernels;   /* Never AUTO. */
    bool holds_next_launch; /* The next kernel is launched in plain stream order. */

    /* Also selects the card, which CUDA keeps per thread: the caller need not be the one that opened it. */
    static cuda_device &of(device *base)
    {
        cuda_device &gpu = *reinterpret_cast<cuda_device *>(base);
        gpu.check(cudaSetDevice(gpu.index));
        return gpu;
    }

    void check(cudaError_t status)
    {
        if (failure == cudaSuccess)
            failure = status;
    }

    /* Whether UNSHARED_SM_BYTES gives each block of the grid an SM of its own. */
    bool can_spread(dim3 grid) const
    {
        return kernels == CUDA_KERNELS_SM90 && int(grid.x * grid.y * grid.z) <= n_sms;
    }

    template <auto Kernel, typename... Args>
    void launch(launch_shape shape, const Args &...args)
    {
        /* The sm80 set keeps to Ampere's means on every card, so that Hopper can test it. */
        const bool is_sm80 = kernels == CUDA_KERNELS_SM80;
        if (is_sm80 && (shape.shared_bytes > SM80_SHARED_BYTES || shape.cluster_blocks > 1))
            check(cudaErrorInvalidValue);
        shape.starts_early = !holds_next_launch && !is_sm80;
        holds_next_launch = false;
        if (failure == cudaSuccess)
            failure = launch_on<Kernel>(stream, shape, args...);
    }
};

extern const offload_ops CUDA_OFFLOAD_OPS;

/* Each kernel set has one of these, which gives a device its groups of operations. */
void sm80_set_groups(device *base);
void sm90_set_groups(device *base);
