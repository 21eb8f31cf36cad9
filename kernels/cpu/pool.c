#include "kernels/cpu/pool.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>

#include "base/clock.h"

/* Longer than the gaps within a forward pass, far shorter than a time slice. */
enum { SPIN_NS = 50000 };

/* Where threads sleep until a condition on the pool's counters holds. */
struct gate {
    pthread_mutex_t lock;
    pthread_cond_t opened;
    atomic_int n_sleepers;
};

struct pool {
    /* The loop. A thread reads these only after claiming a task, which keeps them from changing. */
    pool_task *task;
    const void *context;
    int64_t n_tasks;

    _Atomic int64_t n_unclaimed, n_unfinished;
    atomic_bool closing;
    struct gate work, done;
    int n_workers;
    pthread_t workers[];
};

static void gate_wait(struct gate *gate, bool (*holds)(struct pool *), struct pool *pool)
{
    for (int64_t deadline = clock_now_ns() + SPIN_NS; clock_now_ns() < deadline;) {
        if (holds(pool))
            return;
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
    }
    pthread_mutex_lock(&gate->lock);
    gate->n_sleepers++; /* Before the check: either it sees the change, or gate_wake() sees the sleeper. */
    while (!holds(pool))
        pthread_cond_wait(&gate->opened, &gate->lock);
    gate->n_sleepers--;
    pthread_mutex_unlock(&gate->lock);
}

static void gate_wake(struct gate *gate)
{
    if (gate->n_sleepers == 0)
        return;
    pthread_mutex_lock(&gate->lock);
    pthread_cond_broadcast(&gate->opened);
    pthread_mutex_unlock(&gate->lock);
}

static bool has_work(struct pool *pool)
{
    return pool->n_unclaimed > 0 || pool->closing;
}

static bool is_done(struct pool *pool)
{
    return pool->n_unfinished == 0;
}

static void run_tasks(struct pool *pool)
{
    for (int64_t left; (left = pool->n_unclaimed) > 0;) {
        if (!atomic_compare_exchange_weak(&pool->n_unclaimed, &left, left - 1))
            continue;
        pool->task(pool->context, pool->n_tasks - left);
        if (--pool->n_unfinished == 0)
            gate_wake(&pool->done);
    }
}

static void *work(void *argument)
{
    struct pool *pool = argument;
    pthread_setname_np(pthread_self(), "skimd-cpu");
    while (!pool->closing) {
        gate_wait(&pool->work, has_work, pool);
        run_tasks(pool);
    }
    return NULL;
}

struct pool *pool_new(int n_threads)
{
    struct pool *pool = calloc(1, sizeof *pool + (size_t)n_threads * sizeof(pthread_t));
    if (!pool)
        return NULL;
    pool->work = pool->done = (struct gate){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0};

    /* Workers inherit this mask, which leaves signals to the program's own threads. */
    sigset_t all, saved;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &saved);
    while (pool->n_workers < n_threads - 1 &&
           pthread_create(&pool->workers[pool->n_workers], NULL, work, pool) == 0)
        pool->n_workers++;
    pthread_sigmask(SIG_SETMASK, &saved, NULL);
    return pool;
}

void pool_free(struct pool *pool)
{
    if (!pool)
        return;
    pool->closing = true;
    gate_wake(&pool->work);
    for (int i = 0; i < pool->n_workers; i++)
        pthread_join(pool->workers[i], NULL);
    free(pool);
}

int pool_n_threads(const struct pool *pool)
{
    return pool->n_workers + 1;
}

void pool_run(struct pool *pool, pool_task *task, const void *context, int64_t n_tasks)
{
    if (n_tasks == 1) {
        task(context, 0);
        return;
    }
    pool->task = task;
    pool->context = context;
    pool->n_tasks = n_tasks;
    pool->n_unfinished = n_tasks;
    pool->n_unclaimed = n_tasks;
    gate_wake(&pool->work);
    run_tasks(pool);
    gate_wait(&pool->done, is_done, pool);
}
