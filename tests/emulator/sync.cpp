/* Everything at which threads meet: a warp's collectives, block and cluster barriers, and mbarriers. */
#include "tests/emulator/machine.h"

using namespace emulator;

/* Runs the collective that `member` is in, if all its lanes have come. */
static bool try_collective(const thread &member)
{
    warp &state = member.owner->warps[member.index / 32];
    const unsigned mask = member.collective_mask & state.live_lanes;
    if ((state.waiting_lanes & mask) != mask)
        return false;
    thread *lanes = member.owner->threads + (member.index & ~31);
    void *operands[32] = {};
    for (int i = 0; i < 32; i++) {
        if (!(mask >> i & 1))
            continue;
        if (lanes[i].collective_mask != member.collective_mask || lanes[i].combine != member.combine)
            return false;
        operands[i] = lanes[i].operand;
    }
    member.combine(operands);
    state.waiting_lanes &= ~mask;
    for (int i = 31; i >= 0; i--)
        if (mask >> i & 1 && &lanes[i] != self)
            wake(lanes[i]);
    return true;
}

void emulator::warp_collective(const char *name, unsigned mask, void *operand, void (*combine)(void *const *))
{
    if (!(mask >> lane() & 1))
        fail("%s: the lane is not in its own mask", name);
    self->collective_mask = mask;
    self->combine = combine;
    self->operand = operand;
    self->owner->warps[self->index / 32].waiting_lanes |= 1U << lane();
    if (!try_collective(*self))
        sleep_on(name, name);
}

void __syncwarp(unsigned mask)
{
    warp_collective("__syncwarp", mask, nullptr, [](void *const *) {});
}

static bool try_barrier(barrier &state, int n_threads)
{
    if (!state.n_arrived || state.n_arrived < n_threads)
        return false;
    state.n_arrived = 0;
    wake_all(*self->owner, &state);
    return true;
}

void __syncthreads()
{
    barrier &state = self->owner->barriers[0];
    state.n_arrived++;
    if (!try_barrier(state, self->owner->n_live))
        sleep_on(&state, "barrier");
}

static bool arrive_at_named(int id, int n_threads)
{
    if (id < 1 || id > 15 || n_threads < 32 || n_threads % 32)
        fail("there is no barrier %d for %d threads", id, n_threads);
    barrier &state = self->owner->barriers[id];
    if (state.n_arrived++ && state.n_expected != n_threads)
        fail("barrier %d is used for %d and %d threads at once", id, state.n_expected, n_threads);
    state.n_expected = n_threads;
    return try_barrier(state, n_threads);
}

void barrier_sync(int id, int n_threads)
{
    if (!arrive_at_named(id, n_threads))
        sleep_on(&self->owner->barriers[id], "barrier");
}

void barrier_arrive(int id, int n_threads)
{
    __syncwarp(); /* A warp arrives as one, so no lane may come again before the others have. */
    arrive_at_named(id, n_threads);
}

static bool try_cluster_barrier()
{
    if (!running.n_arrived || running.n_arrived < running.n_live)
        return false;
    running.n_arrived = 0;
    for (block &member : running.blocks)
        wake_all(member, &running);
    return true;
}

void cluster_sync()
{
    running.n_arrived++;
    if (!try_cluster_barrier())
        sleep_on(&running, "cluster_sync");
}

void emulator::leave_barriers()
{
    block &owner = *self->owner;
    warp &state = owner.warps[self->index / 32];
    state.live_lanes &= ~(1U << lane());
    for (int i = 0; i < 32 && state.waiting_lanes; i++)
        if (state.waiting_lanes >> i & 1)
            try_collective(owner.threads[(self->index & ~31) + i]);
    try_barrier(owner.barriers[0], owner.n_live);
    try_cluster_barrier();
}

void *emulator::twin(const void *object, int rank)
{
    if (rank < 0 || rank >= running.shape.cluster_blocks)
        fail("the cluster has no rank %d", rank);
    const block &owner = check_shared("cluster_twin", object, 1, 1);
    return running.blocks[rank].shared + (static_cast<const uint8_t *>(object) - owner.shared);
}

static block &check_mbarrier(const mbarrier &state)
{
    block &owner = check_shared("mbarrier", &state, sizeof state, alignof(mbarrier));
    if (!state.n_per_phase || state.n_missing > state.n_per_phase)
        fail("an mbarrier is used before init(), or was overwritten");
    return owner;
}

static bool try_end_phase(mbarrier &state)
{
    if (state.n_missing || state.missing_bytes)
        return false;
    state.parity ^= 1;
    state.n_missing = state.n_per_phase;
    return true;
}

void emulator::count_bytes(mbarrier &state, int size_bytes)
{
    block &owner = check_mbarrier(state);
    state.missing_bytes -= size_bytes;
    if (try_end_phase(state))
        wake_all(owner, &state);
}

void mbarrier::init(int n_arrivals)
{
    check_shared("mbarrier", this, sizeof *this, alignof(mbarrier));
    *this = {0, uint32_t(n_arrivals), uint32_t(n_arrivals), 0};
}

void mbarrier::arrive_expecting(int size_bytes)
{
    block &owner = check_mbarrier(*this);
    if (!n_missing)
        fail("an mbarrier gets more than its %d arrivals in one phase", n_per_phase);
    missing_bytes += size_bytes;
    n_missing--;
    /* The waiters go first, so that a slot that is released too early is overwritten in time to show. */
    if (try_end_phase(*this))
        yield_to_waiters(owner, this);
}

void mbarrier::arrive()
{
    arrive_expecting(0);
}

void mbarrier::arrive_at(int rank)
{
    cluster_twin(this, rank)->arrive();
}

void cluster_send(float4 &shared, float4 value, mbarrier &barrier, int rank)
{
    check_shared("cluster_send", &shared, sizeof shared, sizeof shared);
    *cluster_twin(&shared, rank) = value;
    count_bytes(*cluster_twin(&barrier, rank), sizeof value);
}

void mbarrier::wait(int phase_parity)
{
    check_mbarrier(*this);
    if (phase_parity & ~1)
        fail("%d is not a parity", phase_parity);
    while (parity == phase_parity)
        sleep_on(this, "mbarrier");
}
