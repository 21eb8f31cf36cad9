/* upload() and download(). The copy engine takes its work in order, so a step's few bytes would wait there behind the
 * host tier's pages. A kernel therefore copies them, over the bus, where the host's side is pinned. */
#include "kernels/cuda/runtime/transfer.cuh"

#include "kernels/cuda/runtime/device.cuh"

namespace
{

constexpr int THREADS = 256;
constexpr size_t MAX_KERNEL_BYTES = 64 << 10;

/* Grid: a thread for each word. */
__global__ void __launch_bounds__(THREADS) transfer_kernel(uint32_t *dst, const uint32_t *src, int n_words)
{
    grid_wait();
    const int i = int(blockIdx.x * THREADS + threadIdx.x);
    if (i < n_words)
        dst[i] = src[i];
}

bool is_pinned(const void *host)
{
    cudaPointerAttributes attributes = {};
    return cudaPointerGetAttributes(&attributes, host) == cudaSuccess &&
           attributes.type == cudaMemoryTypeHost;
}

void transfer(cuda_device &gpu, void *dst, const void *src, size_t size_bytes, cudaMemcpyKind kind)
{
    const bool has_words =
        size_bytes > 0 && (uintptr_t(dst) | uintptr_t(src) | size_bytes) % sizeof(uint32_t) == 0;
    if (!has_words || size_bytes > MAX_KERNEL_BYTES || !is_pinned(kind == cudaMemcpyHostToDevice ? src : dst))
        return gpu.check(cudaMemcpyAsync(dst, src, size_bytes, kind, gpu.stream));

    /* Like any copy, it overlaps neither the kernel before nor the one after. */
    const int n_words = int(size_bytes / sizeof(uint32_t));
    gpu.holds_next_launch = true;
    gpu.launch<transfer_kernel>({dim3(CEIL_DIV(n_words, THREADS)), THREADS}, static_cast<uint32_t *>(dst),
                                static_cast<const uint32_t *>(src), n_words);
    gpu.holds_next_launch = true;
}

} // namespace

void cuda_upload(device *base, void *dst, const void *host_src, size_t size_bytes)
{
    transfer(cuda_device::of(base), dst, host_src, size_bytes, cudaMemcpyHostToDevice);
}

void cuda_download(device *base, void *host_dst, const void *src, size_t size_bytes)
{
    transfer(cuda_device::of(base), host_dst, src, size_bytes, cudaMemcpyDeviceToHost);
}
