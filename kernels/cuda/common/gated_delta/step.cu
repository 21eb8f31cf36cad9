/* Gated DeltaNet for the decode rows of each sequence, from the input GEMM's result to the output GEMM's input.
 * Grid:  (value head, sequences a stride apart). A block keeps its head's weights for all of its sequences.
 * Warps: a warp holds 16 value columns of the state in registers, so sums over keys stay within four lanes.
 * Loads: all but the token itself arrives before grid_wait(). With few sequences the cost is then one round of
 *        loads, two barriers and the state's way back; with many it is the states' trip through the SMs.
 * Runs:  the block of a run's first row applies the accepted guesses before it waits, and then walks the rows. A second
 *        kernel keeps their inputs, since the other value heads of a key head may still be reading the old ones.
 * Check: tests/kernels, the decode rows of the gated-delta cases; test_runs. */
#include "kernels/cuda/common/gated_delta/gated_delta.cuh"
#include "kernels/cuda/hw/async.cuh"

namespace
{

constexpr int WARPS = DELTA_DIM / 16, THREADS = 32 * WARPS, BLOCKS_PER_SM = 2;

enum sum { SUM_B, SUM_A, SUM_XX, SUM_QQ, SUM_KK, SUM_QK, N_SUMS };

/* What a block's threads tell each other about one token. */
struct alignas(16) token_shared {
    float2 keys[DELTA_DIM]; /* q and k. */
    float v[DELTA_DIM], gate[DELTA_DIM], o[DELTA_DIM];
    float sums[N_SUMS][WARPS];
};

struct step_shared {
    token_shared tokens[2]; /* In turn, since a warp may start a token while another ends the one before. */
};

/* Two arrays of hidden_size words that follow step_shared. A thread reads only what it wrote. */
struct residual_shared {
    uint4 *weights; /* b and a times the norm's weight, as a pair of bf16. */
    float4 *x;
    int n_vectors;

    __device__ residual_shared(step_shared &before, int hidden_size)
        : weights(reinterpret_cast<uint4 *>(&before + 1)),
          x(reinterpret_cast<float4 *>(weights + hidden_size / 4)), n_vectors(hidden_size / 4)
    {
    }
};

/* A thread's two columns of the projection: q and k in the first half of the block, v and z in the second. */
struct column_pair {
    int element, columns[2];
    bool has_keys, keeps_inputs;
    convolution convolutions[2];
    float out_weight;

    __device__ column_pair(const delta_job &p, int head)
        : element(int(threadIdx.x % DELTA_DIM)), has_keys(threadIdx.x < DELTA_DIM),
          keeps_inputs(!has_keys || head % p.group == 0), out_weight(p.out_weight[element])
    {
        const int key_head = head / p.group;
        columns[0] = (has_keys ? key_head : p.v_head(head)) * DELTA_DIM + element;
        columns[1] = (has_keys ? p.k_head(key_head) * DELTA_DIM : p.z_column + head * DELTA_DIM) + element;
#pragma unroll
        for (int i = 0; i < 2; i++)
            convolutions[i] = convolution(
                is_convolved(i) ? reinterpret_cast<const float4 *>(p.conv)[columns[i]] : float4{});
    }

    __device__ bool is_convolved(int i) const
    {
        return i == 0 || has_keys;
    }
};

/* A thread's part of a sequence's past. */
struct past {
    float4 s[STATE_VECTORS];
    uint16_t inputs[DELTA_CONV_WIDTH - 1][2]; /* The oldest first. */

    __device__ void push(const uint16_t (&latest)[2])
    {
#pragma unroll
        for (int i = 0; i < 2; i++)
            inputs[0][i] = inputs[1][i], inputs[1][i] = inputs[2][i], inputs[2][i] = latest[i];
    }
};

__device__ __forceinline__ float4 *state_vectors(const delta_job &p, int slot, int head)
{
    return &p.matrices(slot)[head].vectors[threadIdx.x / 32][0][lane_index()];
}

__device__ __forceinline__ void load_past(past &to, const delta_job &p, const column_pair &mine, int head,
                                          int slot, int position)
{
#pragma unroll
    for (int age = 1; age < DELTA_CONV_WIDTH; age++) {
        const uint16_t *kept = p.kept_inputs(slot, position - age);
#pragma unroll
        for (int i = 0; i < 2; i++)
            to.inputs[DELTA_CONV_WIDTH - 1 - age][i] =
                age <= position && mine.is_convolved(i) ? kept[mine.columns[i]] : 0;
    }
    const float4 *stored = state_vectors(p, slot, head);
#pragma unroll
    for (int i = 0; i < STATE_VECTORS; i++)
        to.s[i] = position > 0 ? __ldcs(stored + 32 * i) : float4{};
}

__device__ __forceinline__ void store_state(const past &from, const delta_job &p, int head, int slot)
{
    float4 *stored = state_vectors(p, slot, head);
#pragma unroll
    for (int i = 0; i < STATE_VECTORS; i++)
        __stcs(stored + 32 * i, from.s[i]);
}

__device__ __forceinline__ void load_gate_weights(const residual_shared &to, const delta_job &p, int head)
{
    const int offset = p.gate_row_offset(head);
    const auto *b = reinterpret_cast<const uint2 *>(static_cast<const uint16_t *>(p.gates.b) + offset);
    const auto *a = reinterpret_cast<const uint2 *>(static_cast<const uint16_t *>(p.gates.a) + offset);
#pragma unroll 2
    for (int i = int(threadIdx.x); i < to.n_vectors; i += THREADS) {
        const float4 norm = __ldg(reinterpret_cast<const float4 *>(p.gates.norm_weight) + i);
        const uint2 of_b = __ldg(b + i), of_a = __ldg(a + i);
        const float2 b01 = unpack_bf16(of_b.x), b23 = unpack_bf16(of_b.y);
        const float2 a01 = unpack_bf16(of_a.x), a23 = unpack_bf16(of_a.y);
        to.weights[i] =
            make_uint4(pack_bf16(b01.x * norm.x, a01.x * norm.x), pack_bf16(b01.y * norm.y, a01.y * norm.y),
                       pack_bf16(b23.x * norm.z, a23.x * norm.z), pack_bf16(b23.y * norm.w, a23.y * norm.w));
    }
}

/* Through shared memory, since no registers are free to keep a whole row in flight. */
__device__ __forceinline__ void request_residual(const residual_shared &to, const delta_job &p, int row)
{
    const float4 *source = reinterpret_cast<const float4 *>(p.gates.residual) + int64_t(row) * to.n_vectors;
#pragma unroll 1
    for (int i = int(threadIdx.x); i < to.n_vectors; i += THREADS)
        async_load(to.x + i, source + i);
}

/* The thread's share of the residual's products with b, with a and with itself. */
__device__ __forceinline__ void multiply_residual(float (&sums)[N_SUMS], const residual_shared &residual)
{
    const auto add = [&](float x, uint32_t pair) {
        const float2 w = unpack_bf16(pair);
        sums[SUM_B] = fmaf(x, w.x, sums[SUM_B]);
        sums[SUM_A] = fmaf(x, w.y, sums[SUM_A]);
        sums[SUM_XX] = fmaf(x, x, sums[SUM_XX]);
    };
    async_wait();
#pragma unroll 1
    for (int i = int(threadIdx.x); i < residual.n_vectors; i += THREADS) {
        const float4 x = residual.x[i];
        const uint4 w = residual.weights[i];
        add(x.x, w.x), add(x.y, w.y), add(x.z, w.z), add(x.w, w.w);
    }
}

/* Fills all of `token` but its o. `sums` has the thread's share of the residual's products. */
__device__ __forceinline__ void share_token(token_shared &token, const delta_job &p, const column_pair &mine,
                                            const past &before, const uint16_t (&inputs)[2],
                                            float (&sums)[N_SUMS])
{
    float x[2];
    const auto widen = [](uint16_t code) { return unpack_bf16(code).x; };
#pragma unroll
    for (int i = 0; i < 2; i++)
        x[i] = mine.convolutions[i](widen(before.inputs[0][i]), widen(before.inputs[1][i]),
                                    widen(before.inputs[2][i]), widen(inputs[i]));
    if (mine.has_keys) {
        token.keys[mine.element] = make_float2(x[0], x[1]);
        sums[SUM_QQ] = x[0] * x[0];
        sums[SUM_KK] = x[1] * x[1];
        sums[SUM_QK] = x[0] * x[1];
    } else {
        token.v[mine.element] = x[0];
        token.gate[mine.element] = mine.out_weight * output_gate(p, widen(inputs[1]));
    }
#pragma unroll
    for (float &sum : sums)
        sum = lanes_sum<32>(sum);
#pragma unroll
    for (int i = 0; i < N_SUMS; i++)
        if (lane_index() == 0)
            token.sums[i][threadIdx.x / 32] = sums[i];
}

__device__ __forceinline__ float total(const token_shared &token, sum which)
{
    float x[WARPS];
    load_floats(x, token.sums[which]);
    return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]));
}

__device__ __forceinline__ float2 gate_of(const token_shared &token, const delta_job &p,
                                          const head_gates &gates)
{
    return gates(p, total(token, SUM_B), total(token, SUM_A), total(token, SUM_XX));
}

/* The q and k of the two keys in a lane's vector i. */
__device__ __forceinline__ float4 keys_of(const token_shared &token, int i)
{
    return reinterpret_cast<const float4 *>(token.keys)[4 * i + lane_index() % 4];
}

/* How a token changes a lane's two columns: S = decay S + k writes^T, with k as the convolution leaves it. */
struct correction {
    float decay, writes[2];
};

/* Finds token.o from the state before the token, as decay S^T q + (k . q) u, so that it need not wait for the
 * state's update. */
__device__ __forceinline__ correction recall(token_shared &token, float2 gate,
                                             const float4 (&s)[STATE_VECTORS])
{
    const float q_scale = inverse_query_length(total(token, SUM_QQ));
    const float k_scale = inverse_key_length(total(token, SUM_KK)), overlap = total(token, SUM_QK);
    float by_q[2] = {}, by_k[2] = {};
#pragma unroll
    for (int i = 0; i < STATE_VECTORS; i++) {
        const float4 keys = keys_of(token, i);
        by_q[0] = fmaf(s[i].y, keys.z, fmaf(s[i].x, keys.x, by_q[0]));
        by_k[0] = fmaf(s[i].y, keys.w, fmaf(s[i].x, keys.y, by_k[0]));
        by_q[1] = fmaf(s[i].w, keys.z, fmaf(s[i].z, keys.x, by_q[1]));
        by_k[1] = fmaf(s[i].w, keys.w, fmaf(s[i].z, keys.y, by_k[1]));
    }
    correction change = {fast_exp2(gate.x), {}};
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int column = int(threadIdx.x / 32) * 16 + 8 * half + lane_index() / 4;
        const float recalled = change.decay * k_scale * lanes_sum<4>(by_k[half]);
        change.writes[half] = k_scale * gate.y * (token.v[column] - recalled);
        const float o = q_scale * fmaf(overlap, change.writes[half], change.decay * lanes_sum<4>(by_q[half]));
        if (lane_index() % 4 == 0)
            token.o[column] = o;
    }
    return change;
}

__device__ __forceinline__ void update(float4 (&s)[STATE_VECTORS], const token_shared &token,
                                       const correction &change)
{
#pragma unroll
    for (int i = 0; i < STATE_VECTORS; i++) {
        const float4 keys = keys_of(token, i);
        s[i] = make_float4(fmaf(keys.y, change.writes[0], change.decay * s[i].x),
                           fmaf(keys.w, change.writes[0], change.decay * s[i].y),
                           fmaf(keys.y, change.writes[1], change.decay * s[i].z),
                           fmaf(keys.w, change.writes[1], change.decay * s[i].w));
    }
}

/* One whole warp. */
__device__ __forceinline__ void store_output(const token_shared &token, const delta_job &p, int head, int row)
{
    const int first = lane_index() % 16 * 8;
    float o[8], gate[8], squares = 0;
    load_floats(o, token.o + first);
    load_floats(gate, token.gate + first);
#pragma unroll
    for (const float x : o)
        squares = fmaf(x, x, squares);
    const float scale = inverse_rms(lanes_sum<16>(squares), DELTA_DIM, p.out_eps);
#pragma unroll
    for (int i = 0; i < 8; i++)
        o[i] *= scale * gate[i];
    store_activations(p.out, row, head * DELTA_DIM + first, o, lane_index() < 16);
}

__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    delta_step_kernel(const __grid_constant__ delta_job p)
{
    auto &shared = shared_memory<step_shared>();
    const int head = int(blockIdx.x);
    const column_pair mine(p, head);
    const head_gates gates(p, head);
    int slot = p.batch.slots[blockIdx.y], position = p.batch.cache_lens[blockIdx.y];
    const residual_shared residual(shared, p.shape.hidden_size);
    load_gate_weights(residual, p, head);

#pragma unroll 1
    for (int row = int(blockIdx.y), turn = 0; row < p.batch.n_rows; row += int(gridDim.y), turn ^= 1) {
        token_shared &token = shared.tokens[turn];
        past state;
        load_past(state, p, mine, head, slot, position);
        const int next = min(row + int(gridDim.y), p.batch.n_rows - 1);
        const int next_slot = p.batch.slots[next], next_position = p.batch.cache_lens[next];
        grid_wait();
        grid_release();

        const uint16_t *projected = element_at<uint16_t>(p.projected, row, 0);
        const uint16_t inputs[] = {projected[mine.columns[0]], projected[mine.columns[1]]};
        request_residual(residual, p, row);
        float sums[N_SUMS] = {};
        multiply_residual(sums, residual);
        share_token(token, p, mine, state, inputs, sums);
        __syncthreads();
        if (threadIdx.x == THREADS - 1 && row + int(gridDim.y) < p.batch.n_rows)
            prefetch_l2(&p.matrices(next_slot)[head], sizeof(delta_matrix));
        const correction change = recall(token, gate_of(token, p, gates), state.s);
        __syncthreads();
        if (threadIdx.x < 32)
            store_output(token, p, head, row);
        update(state.s, token, change);

        store_state(state, p, head, slot);
#pragma unroll
        for (int i = 0; i < 2; i++)
            if (mine.keeps_inputs && mine.is_convolved(i))
                p.kept_inputs(slot, position)[mine.columns[i]] = inputs[i];
        slot = next_slot;
        position = next_position;
    }
}

/* Runs */

/* Starts with the first of the shared tokens, and leaves both free. */
__device__ __forceinline__ void apply_accepted(past &state, step_shared &shared, const delta_job &p,
                                               const column_pair &mine, int slot, int n_accepted)
{
#pragma unroll 1
    for (int i = 0; i < n_accepted; i++) {
        token_shared &token = shared.tokens[i % 2];
        const uint16_t *kept = p.guessed_inputs(slot, i);
        const uint16_t inputs[] = {kept[mine.columns[0]],
                                   mine.is_convolved(1) ? kept[mine.columns[1]] : uint16_t()};
        const float2 gate = p.guessed_gates(slot, i)[blockIdx.x];
        float sums[N_SUMS] = {};
        share_token(token, p, mine, state, inputs, sums);
        __syncthreads();
        update(state.s, token, recall(token, gate, state.s));
        state.push(inputs);
    }
    __syncthreads();
}

/* Grid: (value head, row). */
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    delta_run_kernel(const __grid_constant__ delta_job p)
{
    const decode_run run = p.batch.runs[blockIdx.y];
    if (run.first_row != int(blockIdx.y))
        return;
    auto &shared = shared_memory<step_shared>();
    const int head = int(blockIdx.x), slot = p.batch.slots[run.first_row];
    const int end_row = run.first_row + run.n_rows, first_guess = end_row - run.n_guesses;
    const column_pair mine(p, head);
    const head_gates gates(p, head);
    const residual_shared residual(shared, p.shape.hidden_size);
    load_gate_weights(residual, p, head);
    past state;
    load_past(state, p, mine, head, slot, p.batch.cache_lens[run.first_row] - run.n_accepted);
    apply_accepted(state, shared, p, mine, slot, run.n_accepted);
    grid_wait();
    grid_release();

    uint16_t inputs[2];
    const auto request = [&](int row) {
        request_residual(residual, p, row);
        const uint16_t *projected = element_at<uint16_t>(p.projected, row, 0);
        inputs[0] = projected[mine.columns[0]], inputs[1] = projected[mine.columns[1]];
    };
    request(run.first_row);
#pragma unroll 1
    for (int row = run.first_row; row < end_row; row++) {
        token_shared &token = shared.tokens[row % 2];
        float sums[N_SUMS] = {};
        multiply_residual(sums, residual);
        share_token(token, p, mine, state, inputs, sums);
        state.push(inputs);
        if (row + 1 < end_row)
            request(row + 1);
        __syncthreads();
        const float2 gate = gate_of(token, p, gates);
        const correction change = recall(token, gate, state.s);
        __syncthreads();
        if (threadIdx.x < 32)
            store_output(token, p, head, row);
        update(state.s, token, change);
        if (row == first_guess - 1)
            store_state(state, p, head, slot);
        if (row >= first_guess && threadIdx.x == 0)
            p.guessed_gates(slot, row - first_guess)[head] = gate;
    }
}

/* Grid: (8 THREADS channels, row). The ring comes first, as some of its new rows are still among the old guesses. */
__global__ void __launch_bounds__(THREADS) keep_inputs_kernel(const __grid_constant__ delta_job p)
{
    grid_release();
    const int row = int(blockIdx.y), channel = int(blockIdx.x * THREADS + threadIdx.x) * 8;
    const decode_run run = p.batch.runs[row];
    const int slot = p.batch.slots[row], position = p.batch.cache_lens[row],
              n_certain = run.n_rows - run.n_guesses;
    grid_wait();
    if (run.first_row != row || channel >= p.n_channels)
        return;
    /* Several loads at a time, as the compiler could move none above a store. */
    const auto copy = [&](int first, int end, const auto &place_of) {
        uint4 vectors[DELTA_CONV_WIDTH];
#pragma unroll
        for (int i = 0; i < DELTA_CONV_WIDTH; i++) {
            const int offset = min(first + i, end - 1);
            const uint16_t *from = offset < 0 ? p.guessed_inputs(slot, run.n_accepted + offset)
                                              : element_at<uint16_t>(p.projected, row + offset, 0);
            vectors[i] = *reinterpret_cast<const uint4 *>(from + channel);
        }
#pragma unroll
        for (int i = 0; i < DELTA_CONV_WIDTH && first + i < end; i++)
            *reinterpret_cast<uint4 *>(place_of(first + i) + channel) = vectors[i];
    };
    copy(max(n_certain - DELTA_CONV_WIDTH, -run.n_accepted), n_certain,
         [&](int offset) { return p.kept_inputs(slot, position + offset); });
    for (int first = n_certain; first < run.n_rows; first += DELTA_CONV_WIDTH)
        copy(first, run.n_rows, [&](int offset) { return p.guessed_inputs(slot, offset - n_certain); });
}

} // namespace

int delta_step_max_hidden_size(int shared_bytes)
{
    return int((shared_bytes - sizeof(step_shared)) / (2 * sizeof(float))) / 8 * 8;
}

void delta_step(cuda_device &gpu, const delta_job &job)
{
    const int n_heads = job.shape.n_value_heads;
    const dim3 grid(n_heads, MIN(job.batch.n_rows, MAX(BLOCKS_PER_SM * gpu.n_sms / n_heads, 1)));
    const int shared_bytes = int(sizeof(step_shared) + 2 * sizeof(float) * job.shape.hidden_size);
    if (!job.batch.runs)
        return gpu.launch<delta_step_kernel>({grid, THREADS, shared_bytes}, job);
    gpu.launch<delta_run_kernel>({dim3(n_heads, job.batch.n_rows), THREADS, shared_bytes}, job);
    gpu.launch<keep_inputs_kernel>({dim3(CEIL_DIV(job.n_channels, 8 * THREADS), job.batch.n_rows), THREADS},
                                   job);
}
