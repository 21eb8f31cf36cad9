/* The CUDA device's runtime: memory, the stream, events and graphs. The operations have files of their own. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels/cuda/runtime/device.cuh"
#include "kernels/cuda/runtime/transfer.cuh"

static int report(const cuda_device &gpu, error *err)
{
    if (gpu.failure == cudaSuccess)
        return 0;
    return error_set(err, EIO, "%s (cuda:%d) has failed: %s", gpu.base.name, gpu.index,
                     cudaGetErrorString(gpu.failure));
}

/* Running out of memory is the caller's to handle. Any other failure sticks. */
static bool allocated(cuda_device &gpu, cudaError_t status)
{
    if (status == cudaErrorMemoryAllocation)
        cudaGetLastError();
    else
        gpu.check(status);
    return status == cudaSuccess;
}

static void cuda_close(device *base)
{
    cuda_device &gpu = cuda_device::of(base);
    cudaStreamSynchronize(gpu.stream);
    cudaStreamDestroy(gpu.stream);
    free(&gpu);
}

static void *cuda_alloc(device *base, size_t size_bytes)
{
    cuda_device &gpu = cuda_device::of(base);
    void *memory = nullptr;
    return allocated(gpu, cudaMalloc(&memory, MAX(size_bytes, 1))) ? memory : nullptr;
}

static void cuda_free(device *base, void *memory)
{
    cuda_device &gpu = cuda_device::of(base);
    gpu.check(cudaFree(memory));
}

static void *cuda_alloc_host(device *base, size_t size_bytes)
{
    cuda_device &gpu = cuda_device::of(base);
    void *memory = nullptr;
    return allocated(gpu, cudaMallocHost(&memory, MAX(size_bytes, 1))) ? memory : nullptr;
}

static void cuda_free_host(device *base, void *memory)
{
    cuda_device &gpu = cuda_device::of(base);
    gpu.check(cudaFreeHost(memory));
}

static void cuda_memory_info(device *base, size_t *free_bytes, size_t *total_bytes)
{
    cuda_device &gpu = cuda_device::of(base);
    *free_bytes = *total_bytes = 0;
    gpu.check(cudaMemGetInfo(free_bytes, total_bytes));
}

static void cuda_zero(device *base, void *dst, size_t size_bytes)
{
    cuda_device &gpu = cuda_device::of(base);
    gpu.check(cudaMemsetAsync(dst, 0, size_bytes, gpu.stream));
}

static void cuda_copy(device *base, void *dst, const void *src, size_t size_bytes)
{
    cuda_device &gpu = cuda_device::of(base);
    gpu.check(cudaMemcpyAsync(dst, src, size_bytes, cudaMemcpyDeviceToDevice, gpu.stream));
}

static int cuda_synchronize(device *base, error *err)
{
    cuda_device &gpu = cuda_device::of(base);
    gpu.check(cudaStreamSynchronize(gpu.stream));
    return report(gpu, err);
}

static device_event *cuda_event_new(device *base)
{
    cuda_device &gpu = cuda_device::of(base);
    cudaEvent_t event = nullptr;
    if (!allocated(gpu, cudaEventCreateWithFlags(&event, cudaEventDisableTiming)))
        return nullptr;
    return reinterpret_cast<device_event *>(event);
}

static void cuda_event_free(device *base, device_event *event)
{
    cuda_device &gpu = cuda_device::of(base);
    if (event)
        gpu.check(cudaEventDestroy(reinterpret_cast<cudaEvent_t>(event)));
}

static void cuda_event_record(device *base, device_event *event)
{
    cuda_device &gpu = cuda_device::of(base);
    gpu.check(cudaEventRecord(reinterpret_cast<cudaEvent_t>(event), gpu.stream));
}

static int cuda_event_wait(device *base, device_event *event, error *err)
{
    cuda_device &gpu = cuda_device::of(base);
    gpu.check(cudaEventSynchronize(reinterpret_cast<cudaEvent_t>(event)));
    return report(gpu, err);
}

static void cuda_graph_begin(device *base)
{
    cuda_device &gpu = cuda_device::of(base);
    gpu.check(cudaStreamBeginCapture(gpu.stream, cudaStreamCaptureModeThreadLocal));
}

static int cuda_graph_end(device *base, device_graph **out, error *err)
{
    cuda_device &gpu = cuda_device::of(base);
    cudaGraph_t graph = nullptr;
    gpu.check(cudaStreamEndCapture(gpu.stream, &graph));

    /* The upload takes the graph's memory now, so that no launch can run out of it. */
    cudaGraphExec_t executable = nullptr;
    const bool ready = gpu.failure == cudaSuccess &&
                       allocated(gpu, cudaGraphInstantiate(&executable, graph, 0)) &&
                       allocated(gpu, cudaGraphUpload(executable, gpu.stream));
    if (graph)
        cudaGraphDestroy(graph);
    if (ready) {
        *out = reinterpret_cast<device_graph *>(executable);
        return 0;
    }
    if (executable)
        cudaGraphExecDestroy(executable);
    if (gpu.failure != cudaSuccess)
        return report(gpu, err);
    return error_set(err, ENOMEM, "%s has no memory left for a CUDA graph", gpu.base.name);
}

static void cuda_graph_launch(device *base, device_graph *graph)
{
    cuda_device &gpu = cuda_device::of(base);
    if (gpu.failure == cudaSuccess)
        gpu.check(cudaGraphLaunch(reinterpret_cast<cudaGraphExec_t>(graph), gpu.stream));
}

static void cuda_graph_free(device *base, device_graph *graph)
{
    cuda_device &gpu = cuda_device::of(base);
    if (graph)
        gpu.check(cudaGraphExecDestroy(reinterpret_cast<cudaGraphExec_t>(graph)));
}

static constexpr device_ops CUDA_OPS = [] {
    device_ops ops = {};
    ops.close = cuda_close;
    ops.alloc = cuda_alloc;
    ops.free = cuda_free;
    ops.alloc_host = cuda_alloc_host;
    ops.free_host = cuda_free_host;
    ops.memory_info = cuda_memory_info;
    ops.upload = cuda_upload;
    ops.download = cuda_download;
    ops.zero = cuda_zero;
    ops.copy = cuda_copy;
    ops.synchronize = cuda_synchronize;
    ops.event_new = cuda_event_new;
    ops.event_free = cuda_event_free;
    ops.event_record = cuda_event_record;
    ops.event_wait = cuda_event_wait;
    return ops;
}();

static constexpr graph_ops GRAPH_OPS = [] {
    graph_ops ops = {};
    ops.begin = cuda_graph_begin;
    ops.end = cuda_graph_end;
    ops.launch = cuda_graph_launch;
    ops.free = cuda_graph_free;
    return ops;
}();

static int find_card(cudaDeviceProp *properties, int index, error *err)
{
    int driver = 0, n_cards = 0;
    cudaDriverGetVersion(&driver);
    if (!driver)
        return error_set(err, ENODEV, "no NVIDIA driver is installed");
    cudaError_t status = cudaGetDeviceCount(&n_cards);
    if (status == cudaErrorInsufficientDriver)
        return error_set(err, ENOTSUP,
                         "the NVIDIA driver is for CUDA %d.%d, and this build needs %d; update it",
                         driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    if (status == cudaErrorNoDevice)
        return error_set(err, ENODEV, "no NVIDIA GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES");
    if (status == cudaSuccess && (index < 0 || index >= n_cards))
        return error_set(err, ENODEV, "there is no cuda:%d; the last GPU is cuda:%d", index, n_cards - 1);
    if (status == cudaSuccess)
        status = cudaGetDeviceProperties(properties, index);
    if (status != cudaSuccess)
        return error_set(err, EIO, "the NVIDIA driver does not start: %s", cudaGetErrorString(status));
    return 0;
}

/* The build leaves out a set for which it has no target. */
static constexpr void (*SET_GROUPS[])(device *) = {
    nullptr,
#ifdef WITHOUT_SM80
    nullptr,
#else
    sm80_set_groups,
#endif
#ifdef WITHOUT_SM90
    nullptr,
#else
    sm90_set_groups,
#endif
};

static int choose_kernels(cuda_kernels *out, const cuda_options &options, const cudaDeviceProp &card,
                          error *err)
{
    const auto refuse = [&](const char *reason) {
        return error_set(err, ENOTSUP, "cuda:%d is %s (compute capability %d.%d), %s", options.index,
                         card.name, card.major, card.minor, reason);
    };
    const bool is_hopper = card.major == 9 && card.minor == 0;
    *out = options.kernels != CUDA_KERNELS_AUTO ? options.kernels
           : is_hopper                          ? CUDA_KERNELS_SM90
                                                : CUDA_KERNELS_SM80;
    if (card.major < 8)
        return refuse("but skimd needs 8.0 or later");
    if (*out == CUDA_KERNELS_SM90 && !is_hopper)
        return refuse("but the sm90 kernels need a Hopper GPU (9.0)");
    if (!SET_GROUPS[*out])
        return refuse(*out == CUDA_KERNELS_SM80 ? "but this build lacks the sm80 kernels; see -Dgpu_targets"
                                                : "but this build lacks the sm90 kernels; see -Dgpu_targets");
    return 0;
}

int cuda_device_open_with(device **out, const cuda_options *options, error *err)
{
    const int index = options->index;
    cudaDeviceProp properties;
    cuda_kernels kernels;
    if (const int rc = find_card(&properties, index, err))
        return rc;
    if (const int rc = choose_kernels(&kernels, *options, properties, err))
        return rc;
    auto *gpu = static_cast<cuda_device *>(calloc(1, sizeof(cuda_device)));
    if (!gpu)
        return error_set(err, ENOMEM, "out of memory");
    gpu->base.ops = &CUDA_OPS;
    gpu->base.offload = &CUDA_OFFLOAD_OPS;
    gpu->base.kind = DEVICE_CUDA;
    snprintf(gpu->base.name, sizeof gpu->base.name, "%.72s%s", properties.name,
             kernels == CUDA_KERNELS_SM80 ? " (sm80 kernels)" : "");
    gpu->base.graphs = &GRAPH_OPS;
    SET_GROUPS[kernels](&gpu->base);
    gpu->index = index;
    gpu->n_sms = options->n_sms ? options->n_sms : properties.multiProcessorCount;
    gpu->kernels = kernels;

    cudaError_t status = cudaSetDevice(index);
    if (status == cudaSuccess)
        status = cudaStreamCreateWithFlags(&gpu->stream, cudaStreamNonBlocking);
    if (status != cudaSuccess) {
        free(gpu);
        return error_set(err, EIO, "cannot use %s (cuda:%d): %s", properties.name, index,
                         cudaGetErrorString(status));
    }
    *out = &gpu->base;
    return 0;
}

int cuda_device_open(device **out, int index, error *err)
{
    const cuda_options options = {index, CUDA_KERNELS_AUTO, 0};
    return cuda_device_open_with(out, &options, err);
}

void *cuda_device_stream(device *base)
{
    return cuda_device::of(base).stream;
}
