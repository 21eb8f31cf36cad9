/* A ring of shared-memory slots between one loader and its readers. */
#pragma once
#include "kernels/cuda/hw/sync.cuh"

/* Loader and readers each walk the ring with their own cursor. */
struct ring_cursor {
    int slot = 0, parity = 0;

    __device__ void advance(int n_slots)
    {
        if (++slot == n_slots) {
            slot = 0;
            parity ^= 1;
        }
    }
};

template <int MaxSlots>
struct ring_barriers {
    mbarrier full[MaxSlots], empty[MaxSlots];

    /* One thread, before a block or cluster barrier. A slot is free once n_warps have released it, and n_others
     * have arrived from elsewhere in the cluster. */
    __device__ void init(int n_warps, int n_others = 0)
    {
        for (int slot = 0; slot < MaxSlots; slot++) {
            full[slot].init(1);
            empty[slot].init(32 * n_warps + n_others);
        }
        fence_barrier_init();
    }

    __device__ void wait_empty(ring_cursor at)
    {
        empty[at.slot].wait(at.parity ^ 1);
    }

    /* wait_empty(), where readers may release a slot while their loads from it are still on the way. Behind the loads
     * of another block on the SM, those can take longer than the next bulk copy, which only a fence holds back. */
    __device__ void wait_drained(ring_cursor at)
    {
        wait_empty(at);
        fence_async_shared();
    }

    __device__ void wait_full(ring_cursor at)
    {
        full[at.slot].wait(at.parity);
    }

    /* A whole warp. Each lane vouches for its own reads. */
    __device__ void release(int slot)
    {
        empty[slot].arrive();
    }
};
