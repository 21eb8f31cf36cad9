/* What one block of decode attention does: some pages of one row and KV head, into a partial result.
 * Warps: warp 4 loads keys and values into a ring. Warps 0-3 have the group's heads as mma's 16 rows. Each
 *        multiplies a quarter of a page's keys, they swap logits, and each then sums a quarter of the columns.
 *        A group of up to 8 heads fills only one of the rows' two Halves, and the other's softmax is left out.
 *        A head of 512 would not leave its queries room in the registers, so there each warp takes a quarter of
 *        the head through all the keys, and they add up their logits.
 * Packed: the rows of a run see the same pages, so several small groups fill the 16 rows and share the loads.
 * FP8:   codes are widened in registers. K's scales go into the logits, and V's into the weights.
 * Fused: a block can prepare its own queries. The one with the last page then appends the new token, both to the
 *        cache and to its copy in the ring, so that no page has to wait for the QKV projection. Heads of 512
 *        are never fused. */
#pragma once
#include "kernels/cuda/common/attention/append.cuh"
#include "kernels/cuda/common/attention/decode_plan.cuh"
#include "kernels/cuda/sm90/attention/attention.cuh"
#include "kernels/cuda/sm90/ring.cuh"

constexpr int DECODE_WARPS = 4, DECODE_MATH_THREADS = 32 * DECODE_WARPS;

struct decode_params : attend_params {
    prepare_params prepare; /* For the kernels that are fused with it. */
    kv_cache unpooled; /* For the others: the cache, if prepare() has left the pooling of its keys to them. */

    __host__ __device__ int group() const
    {
        return n_heads / cache.n_kv_heads;
    }
};

/* The parts of a head whose logits are computed apart. */
template <int D>
constexpr int HEAD_PARTS = D <= 256 ? 1 : DECODE_WARPS;

template <int D, int Halves>
using logit_exchange = float4[HEAD_PARTS<D> * 4 * Halves][32];

template <int D, kv_format Format, int Halves>
struct alignas(1024) decode_shared {
    /* Two blocks fit an SM, or one beside a GEMM's. FP8 is bound by its arithmetic, and gets a third if registers allow. */
    static constexpr int BLOCKS_PER_SM = D > 256 ? 1 : Format == KV_FP8 &&D <= 128 && Halves == 1 ? 3 : 2;
    static constexpr int SLOTS = BLOCKS_PER_SM == 3 ? 8
                                 : Format == KV_FP8 ? (D <= 128 ? 10 : 5)
                                                    : (D <= 128 ? 6 : 3);
    static constexpr int SLOT_BYTES = kv_half_bytes(D, Format);

    uint8_t slots[SLOTS][SLOT_BYTES]; /* A page's keys, or its values. */
    union {
        uint16_t heads[MAX_GQA_GROUP + 2][D]; /* First the prepared heads, and last a split's outputs. */
        logit_exchange<D, Halves> logits[2];
    };
    float log_sums[MAX_GQA_GROUP];
    rotation<D> angles;
    ring_barriers<SLOTS> ring;
};

__device__ __forceinline__ void sync_math_warps()
{
    barrier_sync(1, DECODE_MATH_THREADS);
}

/* The whole loading warp. Only the choice and the last page are this step's work: other pages need not wait.
 * Where a kernel of its own has prepared the rows, this warp pools the keys. */
template <bool Fused, int D, kv_format Format, int Halves>
__device__ __forceinline__ void load_item(decode_shared<D, Format, Halves> &shared, ring_cursor &at,
                                          const decode_params &p, const decode_item &item)
{
    const int lane = lane_index();
    const int32_t *pages = pages_of(p.batch, item.row);
    const int32_t *chosen =
        p.chosen + (int64_t(item.kv_head) * p.batch.n_rows + item.row) * item.plan.n_chosen;
    if (item.begin < item.plan.n_chosen)
        grid_wait();
    for (int first = item.begin; first < item.end; first += 32) {
        const int mine = first + lane < item.end ? pages[item.plan.block(first + lane, chosen)] : 0;
        /* A short row's pages that find no room in the ring come as far as L2. */
        if (Fused && item.plan.n_pages <= SHORT_ROW_PAGES && lane >= shared.SLOTS / 2 &&
            first + lane < item.end)
            prefetch_l2(kv_block<Format>(p.cache, mine, item.kv_head), 2 * shared.SLOT_BYTES);
        for (int index = first; index < min(first + 32, item.end); index++) {
            const uint8_t *page =
                kv_block<Format>(p.cache, __shfl_sync(ALL_LANES, mine, index - first), item.kv_head);
            if (!Fused && index == item.plan.n_pages - 1)
                grid_wait();
            for (int half = 0; lane == 0 && half < 2; half++, at.advance(shared.SLOTS)) {
                shared.ring.wait_drained(at);
                shared.ring.full[at.slot].arrive_expecting(shared.SLOT_BYTES);
                bulk_load(shared.slots[at.slot], page + half * shared.SLOT_BYTES, shared.SLOT_BYTES,
                          shared.ring.full[at.slot], l2_policy::stream);
            }
        }
    }
    if constexpr (!Fused && D <= 256) {
        if (p.unpooled.pooled && item.begin < item.end && item.end == item.plan.n_pages &&
            ends_a_window(item.plan.position))
            pool_windows<D, Format>(p.unpooled, place(p.batch, item.row), item.kv_head, lane, 32);
    }
}

/* All of a page's logits in every warp, of which each does a quarter of the work. */
template <int D, kv_format Format, int Halves, int Steps>
__device__ __forceinline__ void share_logits(float (&s)[32], logit_exchange<D, Halves> &exchange,
                                             const uint32_t (&q)[Steps][4], const uint8_t *keys, int warp)
{
    constexpr int PIECES = 2 * HEAD_PARTS<D>; /* A piece is eight keys. */
    const int token = HEAD_PARTS<D> == 1 ? warp * 16 : 0, column = warp % HEAD_PARTS<D> * 16 * Steps;
    float mine[4 * PIECES] = {};
    if constexpr (Format == KV_FP8) {
        multiply_fp8_keys(mine, q, keys + fp8_chunk_offset(token, column));
        apply_token_scales<Halves>(mine, fp8_scales(keys, D) + token);
    } else {
        multiply_keys(mine, q, keys + column / 64 * KV_PANEL_BYTES + token * PANEL_ROW_BYTES);
    }
    /* A vector has two pieces of one half. */
    const auto place = [](int vector) { return vector / Halves * 8 + vector % Halves * 2; };
#pragma unroll
    for (int i = 0; i < PIECES / 2 * Halves; i++) {
        const float *x = mine + place(i);
        exchange[PIECES / 2 * Halves * warp + i][lane_index()] = make_float4(x[0], x[1], x[4], x[5]);
    }
    sync_math_warps();
#pragma unroll
    for (int i = 0; i < 4 * Halves; i++) {
        float4 sum = exchange[i][lane_index()];
#pragma unroll
        for (int part = 1; part < HEAD_PARTS<D>; part++) {
            const float4 other = exchange[4 * Halves * part + i][lane_index()];
            sum.x += other.x, sum.y += other.y, sum.z += other.z, sum.w += other.w;
        }
        float *x = s + place(i);
        x[0] = sum.x, x[1] = sum.y, x[4] = sum.z, x[5] = sum.w;
    }
}

/* A thread of the math warps. All of them call each method. */
template <int D, bool Fused, kv_format Format, int Halves, bool Packed = false>
class decode_math
{
  public:
    /* A lane has two heads, and of each its warp's quarter of the columns, in vectors that lie 32 apart. */
    static constexpr int VECTORS = CEIL_DIV(D, 128), VECTOR_COLUMNS = D / 16 / VECTORS;
    using result = partial<D / 16>[2];

    __device__ decode_math(decode_shared<D, Format, Halves> &memory, int of_warp)
        : shared(memory), warp(of_warp)
    {
    }

    /* Waits for the kernel before, and gets the queries. */
    __device__ void begin(const decode_params &p, const decode_item &item)
    {
        if constexpr (Fused) {
            prepare(p, item);
        } else {
            const int64_t entry = int64_t(item.row) * p.n_heads + item.kv_head * p.group();
            const uint16_t *heads =
                static_cast<const uint16_t *>(p.q) + entry * D + warp % HEAD_PARTS<D> * PART;
#pragma unroll
            for (int half = 0; Packed && half < 2; half++)
                last_keys[half] = p.batch.positions[item.row + row_of(half, p, item)] % PAGE_TOKENS;
            grid_wait();
#pragma unroll
            for (int half = 0; half < 2; half++)
                load_fragment_row(q, half, heads + head_of(half, p, item, p.n_heads) * D);
        }
        if constexpr (Format == KV_FP8)
            boost_queries(q);
        drop_unused_rows(q);
    }

    /* The split that starts with page `first` of the plan. */
    __device__ void attend_split(result &out, const row_plan &plan, int first)
    {
        const int first_key = plan.first_key % PAGE_TOKENS;
        const int last_key = Packed ? last_keys[1] : plan.position % PAGE_TOKENS;
        float o[D / 8] = {};
        online_softmax softmax;
        for (int index = first; index < min(first + plan.split_pages, plan.n_pages); index++) {
            const bool is_last = index == plan.n_pages - 1;
            const ring_cursor keys = take_slot(), values = take_slot();
            shared.ring.wait_full(keys);
            if constexpr (Fused) {
                if (is_last) {
                    shared.ring.wait_full(values);
                    append_in_ring(shared.slots[keys.slot], shared.slots[values.slot], last_key);
                }
            }
            float s[32] = {};
            share_logits<D, Format, Halves>(s, shared.logits[turn ^= 1], q, shared.slots[keys.slot], warp);
            shared.ring.release(keys.slot);
            if (index == 0 && first_key > 0) {
                mask_gap(s, 0, 0, first_key);
                mask_gap(s, 1, 0, first_key);
            }
            if (is_last) {
                mask_row<0, 32>(s, 0, Packed ? last_keys[0] : last_key);
                mask_row<0, 32>(s, 1, last_key);
            }
            softmax.step<D, Halves>(s);
            add_values(o, s, softmax, values, is_last ? last_key : PAGE_TOKENS);
            shared.ring.release(values.slot);
        }
#pragma unroll
        for (int half = 0; half < Halves; half++) {
            const auto [inverse, log_sum] = softmax.finish(half);
            const float factor = Format == KV_FP8 ? inverse * FP8_BOOST : inverse;
            out[half].log_sum = log_sum;
#pragma unroll
            for (int n = 0; n < D / 32; n++)
                out[half].output.pairs[n] =
                    pack_bf16(o[4 * n + 2 * half] * factor, o[4 * n + 2 * half + 1] * factor);
        }
    }

    /* `to` has an entry for each head of the group, and those of the next row lie row_stride further on. */
    __device__ void store(const partials &to, const result &from, const decode_params &p,
                          const decode_item &item, int row_stride = 0) const
    {
        const int lane = lane_index(), column = kv_column(warp * D / DECODE_WARPS + lane % 4 * 2);
#pragma unroll
        for (int half = 0; half < Halves; half++) {
            const int head = Packed ? head_of(half, p, item, row_stride) : lane / 4 + 8 * half;
            const bool is_live = lane / 4 + 8 * half < item.n_rows * p.group();
#pragma unroll
            for (int j = 0; j < VECTORS && is_live; j++) {
                bf16_vector<VECTOR_COLUMNS> vector;
#pragma unroll
                for (int i = 0; i < VECTOR_COLUMNS / 2; i++)
                    vector.pairs[i] = from[half].output.pairs[j * VECTOR_COLUMNS / 2 + i];
                *reinterpret_cast<bf16_vector<VECTOR_COLUMNS> *>(to.outputs + head * D + column + 32 * j) =
                    vector;
            }
            if (is_live && column == 0)
                to.log_sums[head] = from[half].log_sum;
        }
    }

    /* After the item's splits, whose barriers have published the appended key. */
    __device__ void end(const decode_params &p, const decode_item &item) const
    {
        const int thread = int(threadIdx.x) % DECODE_MATH_THREADS; /* A known range saves registers. */
        if (Fused && item.end == item.plan.n_pages && p.prepare.cache.pooled &&
            ends_a_window(item.plan.position))
            pool_windows<D, Format>(p.prepare.cache, place(p.batch, item.row), item.kv_head, thread,
                                    DECODE_MATH_THREADS);
    }

  private:
    static constexpr int PART = D / HEAD_PARTS<D>;
    static_assert((!Fused || PART == D) && (!Packed || (!Fused && Halves == 2)));

    decode_shared<D, Format, Halves> &shared;
    const int warp;
    ring_cursor at;
    int turn = 0; /* Pages use the two buffers of logits by turns, which saves a barrier. */
    uint32_t q[PART / 16][4];
    uint4 appended;   /* The thread's vector of the new key and value. */
    int last_keys[2]; /* Packed only: those of the lane's two heads, in the last page. */

    /* Which of the item's rows one of the lane's heads belongs to. Past the item's heads, the last one repeats. */
    __device__ static int row_of(int half, const decode_params &p, const decode_item &item)
    {
        return Packed ? min((lane_index() / 4 + 8 * half) / p.group(), item.n_rows - 1) : 0;
    }

    /* That head's place, where each row's group starts row_stride after the one before. */
    __device__ static int head_of(int half, const decode_params &p, const decode_item &item, int row_stride)
    {
        const int row = row_of(half, p, item);
        return row * row_stride + min(lane_index() / 4 + 8 * half - row * p.group(), p.group() - 1);
    }

    __device__ ring_cursor take_slot()
    {
        const ring_cursor taken = at;
        at.advance(shared.SLOTS);
        return taken;
    }

    template <int Steps>
    __device__ static void drop_unused_rows(uint32_t (&operand)[Steps][4])
    {
#pragma unroll
        for (int step = 0; Halves == 1 && step < Steps; step++)
            operand[step][1] = any_word(), operand[step][3] = any_word();
    }

    __device__ void add_values(float (&o)[D / 8], float (&s)[32], const online_softmax &softmax,
                               ring_cursor values, int last_key)
    {
        uint32_t weights[4][4];
        if constexpr (Format == KV_BF16)
            pack_weights(weights, s);
        softmax.rescale(o);
        shared.ring.wait_full(values);
        if constexpr (Format == KV_FP8)
            pack_fp8_weights<D, Halves>(weights, s, shared.slots[values.slot], last_key);
        drop_unused_rows(weights);
        if constexpr (Format == KV_BF16)
            multiply_values(o, weights, shared.slots[values.slot], warp * D / DECODE_WARPS);
        else
            multiply_fp8_values(o, weights, shared.slots[values.slot], warp * D / DECODE_WARPS);
    }

    __device__ void prepare(const decode_params &p, const decode_item &item)
    {
        constexpr int ROUND_HEADS = DECODE_MATH_THREADS / head_part<D>::LANES;
        constexpr int MAX_ROUNDS = CEIL_DIV(MAX_GQA_GROUP + 2, ROUND_HEADS);
        const int group = p.group(), n_rounds = CEIL_DIV(group + 2, ROUND_HEADS);
        const place to(p.batch, item.row);
        uint8_t *keys = kv_block<Format>(p.cache, to.page, item.kv_head), *values = keys + shared.SLOT_BYTES;
        const bool appends = item.end == item.plan.n_pages;
        head_part<D, Format> parts[MAX_ROUNDS];
#pragma unroll
        for (int round = 0; round < MAX_ROUNDS; round++) {
            parts[round] = {p.prepare, group, round * DECODE_MATH_THREADS + int(threadIdx.x)};
            parts[round].load_weights(p.prepare);
        }
        make_rotation(shared.angles, p.prepare, to.position, DECODE_MATH_THREADS);
        sync_math_warps();
        grid_wait();
        grid_release();

#pragma unroll
        for (head_part<D, Format> &part : parts)
            part.load(part.source(p.prepare, item.row, item.kv_head, group));
#pragma unroll
        for (int round = 0; round < MAX_ROUNDS && round < n_rounds; round++) {
            parts[round].transform(p.prepare, shared.angles);
            parts[round].store_in_rows(shared.heads[0], group + 2);
            if (appends)
                parts[round].store_in_page(keys, values, to.token);
        }
        if (Format == KV_BF16 && appends && to.token == 0)
            zero_later_values<D>(values, 0, DECODE_MATH_THREADS);
        sync_math_warps();
        load_group(q, shared.heads[0], group);
        appended = reinterpret_cast<const uint4 *>(&shared.heads[group])[threadIdx.x % (2 * D / 8)];
        sync_math_warps();
    }

    __device__ void append_in_ring(uint8_t *keys, uint8_t *values, int token) const
    {
        const int element = int(threadIdx.x) * 8;
        if constexpr (Format == KV_FP8) {
            store_fp8_row<D>(element < D ? keys : values, token, {appended}, {element % D}, element < 2 * D);
        } else {
            if (element < 2 * D)
                *reinterpret_cast<uint4 *>((element < D ? keys : values) +
                                           kv_offset(token, kv_column(element % D))) = appended;
            if (token == 0)
                zero_later_values<D>(values, 0, DECODE_MATH_THREADS);
        }
        fence_async_shared(); /* The copy engine writes these slots next. */
        sync_math_warps();
    }
};
