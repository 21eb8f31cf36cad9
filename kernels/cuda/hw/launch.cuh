/* Launching a kernel, and what a kernel knows of its launch.
 *
 * Every launch is a dependent launch: the kernel may start while earlier ones still run. Until it has called
 * grid_wait() it may write no global memory, and read only what no running kernel writes. Every kernel must
 * call it, in at least one thread of each block that does work, or the kernels after it would not wait
 * either. */
#pragma once
#include <cuda_runtime.h>
#include <stdint.h>

struct launch_shape {
    dim3 grid;
    int n_threads;
    int shared_bytes = 0;
    int cluster_blocks = 1; /* Along x. */
};

constexpr int MAX_SHARED_BYTES = 227 * 1024;

template <auto Kernel, typename... Args>
cudaError_t launch_on(cudaStream_t stream, const launch_shape &shape, const Args &...args)
{
    /* One split between shared memory and L1 for all kernels: an SM drains before it changes the split. */
    static const cudaError_t configured = [] {
        cudaFuncSetAttribute(Kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared);
        return cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, MAX_SHARED_BYTES);
    }();
    if (configured != cudaSuccess)
        return configured;

    cudaLaunchAttribute attributes[2] = {};
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed = 1;
    attributes[1].id = cudaLaunchAttributeClusterDimension;
    attributes[1].val.clusterDim = {unsigned(shape.cluster_blocks), 1, 1};
    cudaLaunchConfig_t config = {};
    config.gridDim = shape.grid;
    config.blockDim = dim3(shape.n_threads);
    config.dynamicSmemBytes = shape.shared_bytes;
    config.stream = stream;
    config.attrs = attributes;
    config.numAttrs = shape.cluster_blocks > 1 ? 2 : 1;
    return cudaLaunchKernelEx(&config, Kernel, args...);
}

/* The block's shared memory, 1024-byte aligned. Kernels declare no other. */
template <typename T>
__device__ __forceinline__ T &shared_memory()
{
    extern __shared__ __align__(1024) uint8_t shared_bytes[];
    return *reinterpret_cast<T *>(shared_bytes);
}

__device__ __forceinline__ uint32_t shared_address(const void *pointer)
{
    return uint32_t(__cvta_generic_to_shared(pointer));
}

/* Returns once every earlier kernel has ended and its writes are visible. */
__device__ __forceinline__ void grid_wait()
{
    asm volatile("griddepcontrol.wait;" ::: "memory");
}

/* The next kernel may start once every block has called this or ended. */
__device__ __forceinline__ void grid_release()
{
    asm volatile("griddepcontrol.launch_dependents;");
}

/* A whole warpgroup gives up or claims registers. */
template <int Registers>
__device__ __forceinline__ void shrink_registers()
{
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
__device__ __forceinline__ void grow_registers()
{
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}
