/* The CUDA device's runtime, on the emulator and on the GPU. */
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernels/device.h"
#include "kernels/draw.h"
#include "tests/unit/test.h"

enum { N_VALUES = 1000, SIZE_BYTES = N_VALUES * sizeof(uint16_t), SEED = 5, EXIT_SKIPPED = 77 };

static struct device *gpu;
static uint16_t *values, *host_values;

static void queue_draws(void)
{
    gpu->ops->zero(gpu, values, SIZE_BYTES);
    gpu->core->fill_random(gpu, &(struct fill_random_params){values, N_VALUES, SEED, 1});
}

/* How many values are the expected draws; they are zero afterwards. */
static int take_draws(void)
{
    struct device_event *copied = gpu->ops->event_new(gpu);
    assert_non_null(copied);
    gpu->ops->download(gpu, host_values, values, SIZE_BYTES);
    gpu->ops->event_record(gpu, copied);
    gpu->ops->zero(gpu, values, SIZE_BYTES);
    struct error err;
    assert_int_equal(gpu->ops->event_wait(gpu, copied, &err), 0);
    gpu->ops->event_free(gpu, copied);
    int n_drawn = 0;
    for (int i = 0; i < N_VALUES; i++)
        n_drawn += host_values[i] == draw_weight(SEED, i, 1);
    return n_drawn;
}

static void *queue_draws_thread(void *unused)
{
    queue_draws();
    return unused;
}

TEST(another_thread_may_queue)
{
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, queue_draws_thread, NULL), 0);
    pthread_join(thread, NULL);
    assert_int_equal(take_draws(), N_VALUES);
}

/* A kernel makes the small copies of whole words from and to pinned memory, and the copy engine the others. */
TEST(a_copy_of_any_size_moves_exactly_its_bytes)
{
    enum { ROOM = 70000 };
    static uint8_t pageable[2 * ROOM];
    uint8_t *pinned = gpu->ops->alloc_host(gpu, sizeof pageable), *on_device = gpu->ops->alloc(gpu, ROOM);
    const size_t sizes[] = {4, 6, 1028, 65536, 65540};
    for (size_t i = 0; i < 4 * ARRAY_LEN(sizes); i++) {
        const size_t size_bytes = sizes[i / 4], offset = i % 2;
        uint8_t *sent = i / 2 % 2 ? pageable : pinned, *received = sent + ROOM;
        for (size_t at = 0; at < ROOM; at++)
            sent[at] = (uint8_t)((at + i) % 255 + 1);
        memset(received, 0, ROOM);
        gpu->ops->upload(gpu, on_device + offset, sent, size_bytes);
        gpu->ops->download(gpu, received, on_device + offset, size_bytes);
        assert_int_equal(gpu->ops->synchronize(gpu, &(struct error){0}), 0);
        assert_memory_equal(received, sent, size_bytes);
        assert_int_equal(received[size_bytes], 0);
    }
    gpu->ops->free(gpu, on_device);
    gpu->ops->free_host(gpu, pinned);
}

/* A system call fails where a load would fault. */
TEST(the_host_cannot_read_device_memory)
{
    if (pkey_free(pkey_alloc(0, 0)) < 0)
        skip();
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    queue_draws();
    assert_int_equal(take_draws(), N_VALUES);
    assert_int_equal(write(ends[1], host_values, 1), 1);
    assert_int_equal(write(ends[1], values, 1), -1);
    close(ends[0]);
    close(ends[1]);
}

TEST(a_graph_runs_at_each_launch)
{
    struct device_graph *graph;
    struct error err;
    gpu->ops->zero(gpu, values, SIZE_BYTES);
    gpu->graphs->begin(gpu);
    queue_draws();
    queue_draws();
    assert_int_equal(gpu->graphs->end(gpu, &graph, &err), 0);
    assert_int_equal(take_draws(), 0);
    for (int i = 0; i < 2; i++) {
        gpu->graphs->launch(gpu, graph);
        assert_int_equal(take_draws(), N_VALUES);
    }
    gpu->graphs->free(gpu, graph);
}

TEST(lack_of_memory_does_not_stick)
{
    size_t free_bytes, total_bytes;
    gpu->ops->memory_info(gpu, &free_bytes, &total_bytes);
    assert_in_range(free_bytes, 1, total_bytes);
    assert_null(gpu->ops->alloc(gpu, 2 * total_bytes));
    queue_draws();
    assert_int_equal(take_draws(), N_VALUES);
}

TEST(a_missing_card_is_named)
{
    struct device *missing;
    struct error err;
    assert_int_equal(cuda_device_open(&missing, 99, &err), -ENODEV);
    assert_non_null(strstr(err.message, "cuda:99"));
}

/* Last, because it leaves the device failed. */
TEST(a_failure_sticks)
{
    struct device_graph *graph;
    struct error err;
    assert_int_equal(gpu->graphs->end(gpu, &graph, &err), -EIO);
    queue_draws();
    assert_int_equal(gpu->ops->synchronize(gpu, &err), -EIO);
    assert_non_null(strstr(err.message, gpu->name));
}

int main(void)
{
    /* The second card if there is one, because a new thread starts on the first. */
    struct error err;
    if (cuda_device_open(&gpu, 1, &err) && cuda_device_open(&gpu, 0, &err)) {
        printf("skipped: %s\n", err.message);
        return EXIT_SKIPPED;
    }
    values = gpu->ops->alloc(gpu, SIZE_BYTES);
    host_values = gpu->ops->alloc_host(gpu, SIZE_BYTES);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(another_thread_may_queue),
        cmocka_unit_test(a_copy_of_any_size_moves_exactly_its_bytes),
        cmocka_unit_test(the_host_cannot_read_device_memory),
        cmocka_unit_test(a_graph_runs_at_each_launch),
        cmocka_unit_test(lack_of_memory_does_not_stick),
        cmocka_unit_test(a_missing_card_is_named),
        cmocka_unit_test(a_failure_sticks),
    };
    const int n_failed = cmocka_run_group_tests(tests, NULL, NULL);
    gpu->ops->free_host(gpu, host_values);
    gpu->ops->free(gpu, values);
    gpu->ops->close(gpu);
    return n_failed;
}
