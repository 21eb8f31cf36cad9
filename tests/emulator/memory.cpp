/* Device and pinned memory, and which kernel last wrote each byte of it. */
#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "base/macros.h"
#include "tests/emulator/machine.h"

using namespace emulator;

constexpr size_t TOTAL_BYTES = size_t(2) << 30, PAGE_BYTES = 4096;
constexpr size_t MARGIN_BYTES = 256; /* It keeps an allocation as unaligned as CUDA's may be. */
constexpr uint32_t NOT_ALLOCATED = UINT32_MAX;

struct allocation {
    size_t size_bytes;
    bool is_pinned;

    size_t mapped_bytes() const
    {
        return ROUND_UP(size_bytes + 2 * MARGIN_BYTES, PAGE_BYTES);
    }
};

static void *map_zeros(void *at, size_t size_bytes, int protection) noexcept
{
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0);
    void *memory = mmap(at, size_bytes, protection, flags, -1, 0);
    if (memory == MAP_FAILED)
        fail("cannot map %zu bytes", size_bytes);
    return memory;
}

uint8_t *const emulator::heap = static_cast<uint8_t *>(map_zeros(nullptr, HEAP_BYTES, PROT_NONE));
uint8_t *const emulator::stacks = static_cast<uint8_t *>(map_zeros(nullptr, ALL_STACKS_BYTES, PROT_NONE));
static uint32_t *const writers =
    static_cast<uint32_t *>(map_zeros(nullptr, HEAP_BYTES * sizeof(uint32_t), PROT_READ | PROT_WRITE));

static std::mutex heap_mutex;
static std::map<size_t, allocation> allocations; /* By their offset in the heap. */
static size_t used_bytes;

/* Device memory's protection key. It is -1, which protects nothing, on a CPU without such keys. */
static const int device_key = pkey_alloc(0, PKEY_DISABLE_ACCESS);

device_access::device_access()
{
    pkey_set(device_key, 0);
}

device_access::~device_access()
{
    pkey_set(device_key, PKEY_DISABLE_ACCESS);
}

static cudaError_t allocate(void **memory, allocation wanted)
{
    const std::lock_guard<std::mutex> lock(heap_mutex);
    if (wanted.size_bytes > TOTAL_BYTES - (wanted.is_pinned ? 0 : used_bytes))
        return cudaErrorMemoryAllocation;
    const size_t mapped_bytes = wanted.mapped_bytes();
    size_t first = 0;
    for (const auto &[offset, taken] : allocations) {
        if (first + mapped_bytes < offset)
            break;
        first = offset - MARGIN_BYTES + taken.mapped_bytes();
    }
    if (first + mapped_bytes > HEAP_BYTES)
        return cudaErrorMemoryAllocation;

    memset(map_zeros(heap + first, mapped_bytes, PROT_READ | PROT_WRITE), POISON, mapped_bytes);
    if (!wanted.is_pinned) {
        pkey_mprotect(heap + first, mapped_bytes, PROT_READ | PROT_WRITE, device_key);
        used_bytes += wanted.size_bytes;
    }
    const size_t offset = first + MARGIN_BYTES;
    std::fill(writers + first, writers + offset, NOT_ALLOCATED);
    std::fill(writers + offset + wanted.size_bytes, writers + first + mapped_bytes, NOT_ALLOCATED);
    allocations[offset] = wanted;
    *memory = heap + offset;
    return cudaSuccess;
}

static cudaError_t release(void *memory, bool is_pinned)
{
    const std::lock_guard<std::mutex> lock(heap_mutex);
    const auto found = allocations.find(heap_offset(memory));
    if (found == allocations.end() || found->second.is_pinned != is_pinned)
        return memory ? cudaErrorInvalidValue : cudaSuccess;
    const size_t first = found->first - MARGIN_BYTES, mapped_bytes = found->second.mapped_bytes();
    map_zeros(heap + first, mapped_bytes, PROT_NONE);
    map_zeros(writers + first, mapped_bytes * sizeof *writers, PROT_READ | PROT_WRITE);
    used_bytes -= is_pinned ? 0 : found->second.size_bytes;
    allocations.erase(found);
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t size_bytes)
{
    return allocate(memory, {size_bytes, false});
}

cudaError_t cudaMallocHost(void **memory, size_t size_bytes)
{
    return allocate(memory, {size_bytes, true});
}

cudaError_t cudaFree(void *memory)
{
    return release(memory, false);
}

cudaError_t cudaFreeHost(void *memory)
{
    return release(memory, true);
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes)
{
    const std::lock_guard<std::mutex> lock(heap_mutex);
    *free_bytes = TOTAL_BYTES - used_bytes;
    *total_bytes = TOTAL_BYTES;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *pointer)
{
    const std::lock_guard<std::mutex> lock(heap_mutex);
    const size_t offset = heap_offset(pointer);
    auto found = allocations.upper_bound(offset);
    attributes->type = offset >= HEAP_BYTES || found == allocations.begin() ? cudaMemoryTypeUnregistered
                       : (--found)->second.is_pinned                        ? cudaMemoryTypeHost
                                                                            : cudaMemoryTypeDevice;
    return cudaSuccess;
}

void emulator::check_global(const char *what, const void *pointer, size_t size_bytes, size_t alignment)
{
    if (uintptr_t(pointer) % alignment)
        fail("%s: the global address is not a multiple of %zu", what, alignment);
    const std::lock_guard<std::mutex> lock(heap_mutex);
    const size_t offset = heap_offset(pointer);
    auto found = allocations.upper_bound(offset);
    if (offset >= HEAP_BYTES || found == allocations.begin() || (--found)->second.is_pinned)
        fail("%s: %p is not device memory", what, pointer);
    if (offset - found->first + size_bytes > found->second.size_bytes)
        fail("%s: %zu bytes at offset %zu are outside an allocation of %zu", what, size_bytes,
             offset - found->first, found->second.size_bytes);
}

void emulator::note_access(access kind, const void *global, size_t size_bytes)
{
    uint32_t *const first = writers + heap_offset(global);
    const uint32_t latest = *std::max_element(first, first + size_bytes);
    if (latest == NOT_ALLOCATED)
        check_global(kind == access::read ? "a load" : "a store", global, size_bytes, 1);
    if (kind != access::read) {
        if (running.is_early)
            fail("a store to global memory before grid_wait()");
        std::fill_n(first, size_bytes, order.latest);
    } else if (running.is_early && latest > order.finished && latest < order.latest) {
        fail("a load before grid_wait(), of what a kernel that may still run has written");
    }
}

void emulator::note_atomic(const void *at, size_t size_bytes)
{
    if (heap_offset(at) < HEAP_BYTES)
        note_access(access::write, at, size_bytes);
    else
        check_shared("an atomic", at, size_bytes, size_bytes);
}
