/* One test for each hardware primitive. This file runs on the emulator and on the GPU, so that the two cannot
 * drift apart. Values are small integers, which every type holds and sums exactly. */
#include <stdio.h>

#include <vector>

#include "kernels/cuda/common/layout.cuh"
#include "kernels/cuda/common/numbers.cuh"
#include "kernels/cuda/hw/copy.cuh"
#include "kernels/cuda/hw/mma.cuh"
#include "kernels/cuda/hw/wgmma.cuh"
#include "kernels/cuda/runtime/device.cuh"
#include "kernels/numeric.h"
extern "C" {
#include "tests/unit/test.h"
}

namespace
{

constexpr int N_WORDS = 16384;

struct alignas(1024) scratch {
    uint8_t bytes[40960];
    uint32_t words[256];
    mbarrier barriers[2];
};

device *gpu;
uint32_t *gpu_words;

__host__ __device__ constexpr uint32_t initial_word(int i)
{
    return uint32_t(i) * 2654435761U;
}

/* Runs Kernel(words, args...) on words that start as initial_word(), and returns them. */
template <auto Kernel, typename... Args>
std::vector<uint32_t> run(int n_threads, int cluster_blocks, const Args &...args)
{
    std::vector<uint32_t> words(N_WORDS);
    for (int i = 0; i < N_WORDS; i++)
        words[i] = initial_word(i);
    gpu->ops->upload(gpu, gpu_words, words.data(), N_WORDS * sizeof words[0]);
    cuda_device::of(gpu).launch<Kernel>({dim3(cluster_blocks), n_threads, sizeof(scratch), cluster_blocks},
                                        gpu_words, args...);
    gpu->ops->download(gpu, words.data(), gpu_words, N_WORDS * sizeof words[0]);
    error err;
    if (gpu->ops->synchronize(gpu, &err))
        fail_msg("%s", err.message);
    return words;
}

__device__ scratch &begin()
{
    grid_release();
    grid_wait();
    return shared_memory<scratch>();
}

__global__ void collectives_kernel(uint32_t *words)
{
    begin();
    const int lane = lane_index();
    uint32_t *out = words + 16 * lane;
    out[0] = __shfl_sync(ALL_LANES, lane, 11, 8);
    out[1] = __shfl_xor_sync(ALL_LANES, lane, 5);
    out[2] = __shfl_up_sync(ALL_LANES, lane, 3);
    out[3] = __shfl_down_sync(ALL_LANES, lane, 3, 16);
    out[4] = __ballot_sync(ALL_LANES, lane % 4 == 1);
    out[5] = __any_sync(ALL_LANES, lane == 7) + 2 * __all_sync(ALL_LANES, lane != 7);
    out[6] = __reduce_add_sync(lane < 16 ? 0xffff : 0xffff0000, lane);
    out[7] = __reduce_min_sync(ALL_LANES, lane - 9);
    out[8] = __reduce_max_sync(ALL_LANES, uint32_t(lane - 9));
    out[9] = __byte_perm(0x33221100, 0x77665544, 0x1740);
}

TEST(warp_collectives)
{
    const auto words = run<collectives_kernel>(32, 1);
    for (uint32_t lane = 0; lane < 32; lane++) {
        // clang-format off
        const uint32_t expected[] = {lane / 8 * 8 + 3, lane ^ 5, lane < 3 ? lane : lane - 3,
                                     lane % 16 < 13 ? lane + 3 : lane, 0x22222222, 1, lane < 16 ? 120U : 376U,
                                     uint32_t(-9), uint32_t(-1), 0x11774400};
        // clang-format on
        assert_memory_equal(&words[16 * lane], expected, sizeof expected);
    }
}

__global__ void conversions_kernel(uint32_t *words)
{
    begin();
    uint32_t *out = words + 4 * threadIdx.x;
    const float first = __uint_as_float(out[0] & 0xc7ff8000), second = __uint_as_float(out[1]);
    out[0] = pack_bf16(first, second);
    out[1] = pack_f16(first, second);
    out[2] = pack_fp8(first, second);
    out[3] = __float_as_uint(fast_log2(fast_reciprocal(fast_exp2(float(threadIdx.x) / 16))));
}

TEST(conversions)
{
    const auto words = run<conversions_kernel>(1024, 1);
    for (int i = 0; i < 1024; i++) {
        const float first = float_from_bits(initial_word(4 * i) & 0xc7ff8000);
        const float second = float_from_bits(initial_word(4 * i + 1));
        assert_int_equal(words[4 * i], bf16_from_float(first) | uint32_t(bf16_from_float(second)) << 16);
        assert_int_equal(words[4 * i + 1], f16_from_float(first) | uint32_t(f16_from_float(second)) << 16);
        assert_int_equal(words[4 * i + 2], fp8_from_float(first) | fp8_from_float(second) << 8);
        assert_true(fabsf(float_from_bits(words[4 * i + 3]) + float(i) / 16) < 1e-4F);
    }
}

__global__ void tanh_kernel(uint32_t *words)
{
    begin();
    words[threadIdx.x] = __float_as_uint(fast_tanh(float(threadIdx.x) / 32 - 16));
}

TEST(approximate_tanh)
{
    const auto words = run<tanh_kernel>(1024, 1);
    for (int i = 0; i < 1024; i++) {
        const float wanted = tanhf(float(i) / 32 - 16);
        assert_true(fabsf(float_from_bits(words[i]) - wanted) <= 0x1p-11F * fabsf(wanted));
    }
}

/* Warp 0 hands words to warp 1 through a named barrier, and that to warp 2 through an mbarrier. */
__global__ void barriers_kernel(uint32_t *words)
{
    scratch &shared = begin();
    const int warp = warp_index(), lane = lane_index();
    if (threadIdx.x == 0)
        shared.barriers[0].init(32);
    if (warp == 3)
        return;
    __syncthreads();
    if (warp == 0) {
        shared.words[lane] = lane;
        barrier_arrive(1, 64);
    } else if (warp == 1) {
        shared.barriers[0].wait(1);
        barrier_sync(1, 64);
        shared.words[32 + lane] = shared.words[31 - lane] + 100;
        barrier_sync(2, 64);
        shared.words[64 + lane] = shared.words[32 + (lane ^ 1)];
        shared.barriers[0].arrive();
    } else {
        barrier_sync(2, 64);
        shared.barriers[0].wait(0);
        words[lane] = shared.words[64 + lane];
    }
}

TEST(barriers)
{
    const auto words = run<barriers_kernel>(128, 1);
    for (int lane = 0; lane < 32; lane++)
        assert_int_equal(words[lane], 131 - (lane ^ 1));
}

__global__ void cluster_kernel(uint32_t *words)
{
    scratch &shared = begin();
    const int rank = int(blockIdx.x), next = (rank + 1) % 4;
    shared.words[0] = 10 * rank;
    shared.barriers[0].init(1);
    fence_barrier_init();
    cluster_sync();
    words[rank] = *cluster_twin(&shared.words[0], next);
    shared.barriers[0].arrive_at(next);
    shared.barriers[0].wait(0);
    cluster_sync_relaxed();
}

TEST(clusters)
{
    const auto words = run<cluster_kernel>(1, 4);
    for (int rank = 0; rank < 4; rank++)
        assert_int_equal(words[rank], 10 * ((rank + 1) % 4));
}

/* Each block gets words 0 to 63 from block 0's multicast, and 64 more of its own. */
__global__ void bulk_kernel(uint32_t *words)
{
    scratch &shared = begin();
    const int rank = int(blockIdx.x);
    if (threadIdx.x == 0) {
        shared.barriers[0].init(1);
        fence_barrier_init();
    }
    cluster_sync();
    if (threadIdx.x == 0) {
        prefetch_l2(words, 256);
        shared.barriers[0].arrive_expecting(512);
        bulk_load(shared.words + 64, words + 64 * (1 + rank), 256, shared.barriers[0],
                  rank ? l2_policy::stream : l2_policy::keep);
        if (rank == 0)
            bulk_load_multicast(shared.words, words, 256, shared.barriers[0], 0b11);
    }
    shared.barriers[0].wait(0);
    words[1024 + 128 * rank + threadIdx.x] = shared.words[threadIdx.x];
    cluster_sync();
}

TEST(bulk_loads)
{
    const auto words = run<bulk_kernel>(128, 2);
    for (int rank = 0; rank < 2; rank++)
        for (int i = 0; i < 128; i++)
            assert_int_equal(words[1024 + 128 * rank + i], initial_word(i < 64 ? i : i + 64 * rank));
}

__global__ void gather_kernel(uint32_t *words)
{
    scratch &shared = begin();
    async_load(shared.words + 4 * threadIdx.x, words + 8 * (31 - threadIdx.x));
    async_wait();
    __syncthreads();
    words[1024 + threadIdx.x] = shared.words[4 * (31 - threadIdx.x) + 3];
}

TEST(async_loads)
{
    const auto words = run<gather_kernel>(32, 1);
    for (int i = 0; i < 32; i++)
        assert_int_equal(words[1024 + i], initial_word(8 * i + 3));
}

/* The first group is read while the second may be in flight. In that one, odd threads get zeros. */
__global__ void groups_kernel(uint32_t *words)
{
    uint32_t *mine = begin().words + 8 * threadIdx.x;
    async_load(mine, words + 4 * threadIdx.x);
    async_commit();
    async_load_or_zero(mine + 4, words + 128 + 4 * threadIdx.x, threadIdx.x % 2 == 0);
    async_commit();
    async_wait_groups<1>();
    words[1024 + threadIdx.x] = mine[1];
    async_commit();
    async_wait_groups<1>();
    words[2048 + threadIdx.x] = mine[7];
}

TEST(async_groups)
{
    const auto words = run<groups_kernel>(32, 1);
    for (int i = 0; i < 32; i++) {
        assert_int_equal(words[1024 + i], initial_word(4 * i + 1));
        assert_int_equal(words[2048 + i], i % 2 ? 0 : initial_word(128 + 4 * i + 3));
    }
}

/* Thread i reads the first (i + 1) / 2 bytes of a chunk, then a whole one, then a float. */
__global__ void partial_loads_kernel(uint32_t *words)
{
    uint32_t *mine = reinterpret_cast<uint32_t *>(begin().bytes) + 12 * threadIdx.x;
    async_load_head(mine, words + 4 * threadIdx.x, int(threadIdx.x + 1) / 2);
    async_load_line(mine + 4, words + 128 + 4 * threadIdx.x);
    async_load_float(mine + 8, reinterpret_cast<const float *>(words + 256 + threadIdx.x));
    async_wait();
    for (int i = 0; i < 9; i++)
        words[1024 + 9 * threadIdx.x + i] = mine[i];
}

TEST(partial_async_loads)
{
    const auto words = run<partial_loads_kernel>(32, 1);
    for (int i = 0; i < 32; i++) {
        uint32_t head[4] = {};
        memcpy(head, &words[4 * size_t(i)], (i + 1) / 2);
        assert_memory_equal(&words[1024 + 9 * i], head, sizeof head);
        assert_int_equal(words[1024 + 9 * i + 7], initial_word(128 + 4 * i + 3));
        assert_int_equal(words[1024 + 9 * i + 8], initial_word(256 + i));
    }
}

__global__ void pairs_kernel(uint32_t *words)
{
    begin();
    words[0] = fma_bf16(0x00404040, 0x7e803f81, 0x8000bf80); /* 2^-127 * 2^126, and 3 * (1 + 2^-7) - 1. */
    words[1] = select_bytes(0x11228344, 0x9180);
}

TEST(pairs_and_bytes)
{
    const auto words = run<pairs_kernel>(1, 1);
    assert_int_equal(words[0], 0x3f004002);
    assert_int_equal(words[1], 0xff830044);
}

/* The box of 16 rows at row 4 and byte 128 overhangs a matrix of 14 rows of 208 bytes. */
__global__ void box_kernel(uint32_t *words, const __grid_constant__ tensor_map from,
                           const __grid_constant__ tensor_map to)
{
    scratch &shared = begin();
    shared.barriers[0].init(1);
    fence_barrier_init();
    prefetch_tensor_map(from);
    shared.barriers[0].arrive_expecting(16 * PANEL_ROW_BYTES);
    box_load(shared.bytes, from, 128, 4, shared.barriers[0]);
    shared.barriers[0].wait(0);
    for (int i = 0; i < 16 * 32; i++)
        words[2048 + i] = *reinterpret_cast<uint32_t *>(shared.bytes + panel_offset(i / 32, i % 32 * 4));
    fence_async_shared();
    box_store(to, 128, 4, shared.bytes);
    box_store_wait<0>();
}

TEST(boxes)
{
    tensor_map from, to;
    assert_int_equal(tensor_map_init(&from, gpu_words, 208, 14, 256, 16), cudaSuccess);
    assert_int_equal(tensor_map_init(&to, gpu_words + 4096, 208, 14, 256, 16), cudaSuccess);
    const auto words = run<box_kernel>(1, 1, from, to);
    for (int i = 0; i < 16 * 32; i++) {
        const int row = 4 + i / 32, column = 32 + i % 32, at = row * 64 + column;
        const bool inside = row < 14 && column < 208 / 4;
        assert_int_equal(words[2048 + i], inside ? initial_word(at) : 0);
        assert_int_equal(words[4096 + at], initial_word(inside ? at : 4096 + at));
    }
}

__global__ void matrices_kernel(uint32_t *words)
{
    scratch &shared = begin();
    const int lane = lane_index();
    auto *halves = reinterpret_cast<uint16_t *>(shared.bytes);
    for (int i = lane; i < 256; i += 32)
        halves[i] = uint16_t(i);
    __syncwarp();
    uint32_t plain[4], transposed[4];
    load_matrices(plain, halves + 8 * lane);
    load_matrices_transposed(transposed, halves + 8 * lane);
    store_matrices(shared.words + 4 * lane, plain);
    __syncwarp();
    for (int i = 0; i < 4; i++) {
        words[32 * i + lane] = plain[i];
        words[128 + 32 * i + lane] = transposed[i];
        words[256 + 32 * i + lane] = shared.words[32 * i + lane];
    }
}

TEST(matrix_loads_and_stores)
{
    const auto words = run<matrices_kernel>(32, 1);
    for (int i = 0; i < 128; i++) {
        const int transposed = i / 32 * 64 + i % 4 * 16 + i % 32 / 4;
        assert_int_equal(words[i], 2 * i | (2 * i + 1) << 16);
        assert_int_equal(words[128 + i], transposed | (transposed + 8) << 16);
        assert_int_equal(words[256 + i], words[i]);
    }
}

__host__ __device__ float a_at(int row, int k)
{
    return float(int(initial_word(row * 1000 + k * k) >> 20) % 5 - 2);
}

__host__ __device__ float b_at(int k, int column)
{
    return a_at(64 + column, k);
}

__device__ void make_fragment(uint32_t (&a)[4], int first_k)
{
    for (int i = 0; i < 4; i++) {
        const int row = warp_index() * 16 + lane_index() / 4 + i % 2 * 8;
        const int k = first_k + lane_index() % 4 * 2 + i / 2 * 8;
        a[i] = pack_bf16(a_at(row, k), a_at(row, k + 1));
    }
}

template <int Count>
__device__ void store_product(uint32_t *words, const float (&d)[Count])
{
    const int row = warp_index() * 16 + lane_index() / 4, column = lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < Count; i++)
        words[(row + i / 2 % 2 * 8) * 2 * Count + column + i / 4 * 8 + i % 2] = __float_as_uint(d[i]);
}

void check_product(const std::vector<uint32_t> &words, int m, int n, int k)
{
    for (int i = 0; i < m * n; i++) {
        float sum = 0;
        for (int j = 0; j < k; j++)
            sum += a_at(i / n, j) * b_at(j, i % n);
        if (float_from_bits(words[i]) != sum)
            fail_msg("(%d, %d) of %d x %d is %g, not %g", i / n, i % n, m, n, float_from_bits(words[i]), sum);
    }
}

__global__ void mma_kernel(uint32_t *words)
{
    begin();
    float d[4] = {};
    for (int first_k = 0; first_k < 32; first_k += 16) {
        uint32_t a[4];
        make_fragment(a, first_k);
        const int k = first_k + lane_index() % 4 * 2, column = lane_index() / 4;
        mma_bf16(d, a, pack_bf16(b_at(k, column), b_at(k + 1, column)),
                 pack_bf16(b_at(k + 8, column), b_at(k + 9, column)));
    }
    store_product(words, d);
}

TEST(mma)
{
    check_product(run<mma_kernel>(32, 1), 16, 8, 32);
}

enum form { FP8, BF16, REGISTERS, TRANSPOSED, F16_BOTH_TRANSPOSED };

/* Four steps of k: one panel. */
template <form Form, int N>
__global__ void wgmma_kernel(uint32_t *words)
{
    constexpr int K = Form == FP8 ? 128 : 64, PANEL_BYTES = 64 * PANEL_ROW_BYTES;
    uint8_t *a = begin().bytes, *b = a + PANEL_BYTES;
    const auto put = [](uint8_t *panel, int row, int column, float value) {
        if (Form == FP8)
            panel[panel_offset(row, column)] = fp8_from_float(value);
        else
            *reinterpret_cast<uint16_t *>(panel + panel_offset(row, 2 * column)) =
                Form == F16_BOTH_TRANSPOSED ? f16_from_float(value) : bf16_from_float(value);
    };
    for (int k = int(threadIdx.x); k < K; k += 128) {
        for (int row = 0; row < 64; row++)
            put(a, Form == F16_BOTH_TRANSPOSED ? k : row, Form == F16_BOTH_TRANSPOSED ? row : k,
                a_at(row, k));
        for (int n = 0; n < N; n++) {
            if (Form >= TRANSPOSED)
                put(b + n / 64 * PANEL_BYTES, k, n % 64, b_at(k, n));
            else
                put(b, n, k, b_at(k, n));
        }
    }
    fence_async_shared();
    __syncthreads();

    float d[N / 2] = {99};
    uint32_t fragments[4][4];
#pragma unroll
    for (int step = 0; step < 4; step++)
        make_fragment(fragments[step], 16 * step);
    pin_registers(d);
    pin_registers(fragments);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 4; step++) {
        if constexpr (Form == FP8)
            wgmma_fp8(d, wgmma_tile(a) + 32 * step, wgmma_tile(b) + 32 * step, step > 0);
        else if constexpr (Form == BF16)
            wgmma_bf16(d, wgmma_tile(a) + 32 * step, wgmma_tile(b) + 32 * step, step > 0);
        else if constexpr (Form == F16_BOTH_TRANSPOSED)
            wgmma_16bit<true, true, true>(d, wgmma_tile(a) + 16 * step * PANEL_ROW_BYTES,
                                          wgmma_tile(b, PANEL_BYTES) + 16 * step * PANEL_ROW_BYTES, step > 0);
        else if constexpr (Form == REGISTERS)
            wgmma_bf16_registers<false>(d, fragments[step], wgmma_tile(b) + 32 * step, step > 0);
        else
            wgmma_bf16_registers<true>(d, fragments[step],
                                       wgmma_tile(b, PANEL_BYTES) + 16 * step * PANEL_ROW_BYTES, step > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin_registers(d);
    store_product(words, d);
}

template <form Form>
TEST(wgmma)
{
    constexpr int K = Form == FP8 ? 128 : 64;
    check_product(run<wgmma_kernel<Form, 8>>(128, 1), 64, 8, K);
    check_product(run<wgmma_kernel<Form, 64>>(128, 1), 64, 64, K);
    check_product(run<wgmma_kernel<Form, 128>>(128, 1), 64, 128, K);
    check_product(run<wgmma_kernel<Form, 256>>(128, 1), 64, 256, K);
}

TEST(wgmma_f16)
{
    check_product(run<wgmma_kernel<F16_BOTH_TRANSPOSED, 128>>(128, 1), 64, 128, 64);
}

} // namespace

int main()
{
    error err;
    if (cuda_device_open(&gpu, 0, &err)) {
        printf("skipped: %s\n", err.message);
        return 77;
    }
    gpu_words = static_cast<uint32_t *>(gpu->ops->alloc(gpu, N_WORDS * sizeof(uint32_t)));
    const CMUnitTest tests[] = {
        cmocka_unit_test(warp_collectives),
        cmocka_unit_test(conversions),
        cmocka_unit_test(approximate_tanh),
        cmocka_unit_test(barriers),
        cmocka_unit_test(clusters),
        cmocka_unit_test(bulk_loads),
        cmocka_unit_test(async_loads),
        cmocka_unit_test(async_groups),
        cmocka_unit_test(partial_async_loads),
        cmocka_unit_test(pairs_and_bytes),
        cmocka_unit_test(boxes),
        cmocka_unit_test(matrix_loads_and_stores),
        cmocka_unit_test(mma),
        cmocka_unit_test(wgmma<FP8>),
        cmocka_unit_test(wgmma<BF16>),
        cmocka_unit_test(wgmma<REGISTERS>),
        cmocka_unit_test(wgmma<TRANSPOSED>),
        cmocka_unit_test(wgmma_f16),
    };
    const int n_failed = cmocka_run_group_tests(tests, nullptr, nullptr);
    gpu->ops->free(gpu, gpu_words);
    gpu->ops->close(gpu);
    return n_failed;
}
