/* Barriers within a block and across a cluster, and a cluster's view of its members' shared memory. */
#pragma once
#include "kernels/cuda/hw/sm90.cuh"

/* Lives in shared memory. A phase ends when all its arrivals and all its expected bytes have come. */
struct mbarrier {
    uint64_t state;

    __device__ void init(int n_arrivals)
    {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(n_arrivals)
                     : "memory");
    }

    __device__ void arrive()
    {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    /* Arrives at this barrier's twin in another block of the cluster. */
    __device__ void arrive_at(int rank)
    {
        asm volatile("{ .reg .b32 twin;\n"
                     "mapa.shared::cluster.u32 twin, %0, %1;\n"
                     "mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(shared_address(this)),
                     "r"(rank)
                     : "memory");
    }

    __device__ void arrive_expecting(int size_bytes)
    {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                     "r"(size_bytes)
                     : "memory");
    }

    /* Waits for the end of the phase of this parity. On a new barrier, parity 1 passes at once. */
    __device__ void wait(int parity)
    {
        asm volatile("{ .reg .pred done;\n"
                     "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, 0x989680;\n"
                     "@!done bra again; }" ::"r"(shared_address(this)),
                     "r"(parity)
                     : "memory");
    }
};

/* Between init() and the block or cluster barrier that publishes it. */
__device__ __forceinline__ void fence_barrier_init()
{
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/* Between ordinary accesses to shared memory and those of wgmma or a bulk copy that must follow them. */
__device__ __forceinline__ void fence_async_shared()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* Named barriers 1 to 15, for whole warps. n_threads counts those that sync and those that only arrive. */
__device__ __forceinline__ void barrier_sync(int id, int n_threads)
{
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(n_threads) : "memory");
}

__device__ __forceinline__ void barrier_arrive(int id, int n_threads)
{
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(n_threads) : "memory");
}

/* All threads of the cluster. No block may end while another can still touch its shared memory. */
__device__ __forceinline__ void cluster_sync()
{
    asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

/* Like cluster_sync(), but it publishes no writes, and so does not wait for any. */
__device__ __forceinline__ void cluster_sync_relaxed()
{
    asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

/* The twin, in another block of the cluster, of an object in this block's shared memory. */
template <typename T>
__device__ __forceinline__ T *cluster_twin(T *object, int rank)
{
    uint64_t twin;
    asm("mapa.u64 %0, %1, %2;" : "=l"(twin) : "l"(object), "r"(rank));
    return reinterpret_cast<T *>(twin);
}

/* Stores to the twin of `shared` in a block of the cluster, and counts the bytes on the twin of `barrier`. */
__device__ __forceinline__ void cluster_send(float4 &shared, float4 value, mbarrier &barrier, int rank)
{
    asm volatile(
        "{ .reg .b32 to, counter;\n"
        "mapa.shared::cluster.u32 to, %0, %2;\n"
        "mapa.shared::cluster.u32 counter, %1, %2;\n"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [counter]; }" ::
            "r"(shared_address(&shared)),
        "r"(shared_address(&barrier)), "r"(rank), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
        : "memory");
}
