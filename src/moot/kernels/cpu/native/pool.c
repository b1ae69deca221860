// Threads claim runs of tasks from one counter, long runs first. A job is over when its tasks are, not when
// every worker has reported, so a worker that has no core delays nobody unless it holds a task.
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#define SPIN_NANOSECONDS 300000  // longer than Python takes between two operations of a pass
#define STACK_BYTES (1 << 20)    // tasks keep their tiles on the stack

// Something to wait for: spinning at first, then asleep.
typedef struct {
    pthread_mutex_t mutex;
    pthread_cond_t condition;
    atomic_int sleepers;
} Signal;

struct Pool {
    ALIGNED atomic_int unclaimed;  // negative once the pool is closing
    Task *task;
    const void *job;
    int count;
    ALIGNED atomic_int finished;
    ALIGNED Signal work, done;
    void *workspace;
    size_t workspace_bytes;
    int threads;
    pthread_t workers[];
};

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

INLINE void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static bool has_work(Pool *pool) { return pool->unclaimed != 0; }
static bool is_done(Pool *pool) { return pool->finished == pool->count; }

static void wait_until(bool ready(Pool *), Pool *pool, Signal *signal) {
    for (int64_t deadline = nanoseconds() + SPIN_NANOSECONDS; nanoseconds() < deadline;) {
        for (int spin = 0; spin < 256; spin++) {
            if (ready(pool)) return;
            relax();
        }
        sched_yield();
    }
    pthread_mutex_lock(&signal->mutex);
    signal->sleepers++;
    if (!ready(pool)) pthread_cond_wait(&signal->condition, &signal->mutex);
    signal->sleepers--;
    pthread_mutex_unlock(&signal->mutex);
}

static void wake(Signal *signal) {
    if (signal->sleepers == 0) return;
    pthread_mutex_lock(&signal->mutex);
    pthread_cond_broadcast(&signal->condition);
    pthread_mutex_unlock(&signal->mutex);
}

// The job's fields are read only while holding a claim, which keeps that job from ending.
static void take_tasks(Pool *pool) {
    for (int left; (left = pool->unclaimed) > 0;) {
        int claimed = divide_up(left, 2 * pool->threads);
        if (!atomic_compare_exchange_weak(&pool->unclaimed, &left, left - claimed)) continue;
        int count = pool->count;
        for (int i = 0; i < claimed; i++) pool->task(pool->job, count - left + i);
        if (atomic_fetch_add(&pool->finished, claimed) + claimed == count) wake(&pool->done);
    }
}

static void *work(void *argument) {
    Pool *pool = argument;
    while (pool->unclaimed >= 0) {
        take_tasks(pool);
        wait_until(has_work, pool, &pool->work);
    }
    return NULL;
}

void pool_run(Pool *pool, Task *task, const void *job, int count) {
    if (count == 1) task(job, 0);
    if (count <= 1) return;
    pool->task = task, pool->job = job, pool->count = count;
    pool->finished = 0;
    pool->unclaimed = count;
    wake(&pool->work);
    take_tasks(pool);
    while (!is_done(pool)) wait_until(is_done, pool, &pool->done);
}

static size_t whole_lines(size_t bytes) { return (bytes / CACHE_LINE + 1) * CACHE_LINE; }

bool pool_workspace(Pool *pool, int count, const size_t sizes[], void *arrays[]) {
    size_t total = 0;
    for (int i = 0; i < count; i++) total += whole_lines(sizes[i]);
    if (total > pool->workspace_bytes) {
        free(pool->workspace);
        pool->workspace = aligned_alloc(CACHE_LINE, total);
        pool->workspace_bytes = pool->workspace ? total : 0;
        if (!pool->workspace) return false;
    }
    char *next = pool->workspace;
    for (int i = 0; i < count; next += whole_lines(sizes[i++])) arrays[i] = next;
    return true;
}

static void close_pool(Pool *pool, int workers) {
    pool->unclaimed = -1;
    wake(&pool->work);
    for (int i = 0; i < workers; i++) pthread_join(pool->workers[i], NULL);
    free(pool->workspace);
    free(pool);
}

// `threads` counts the caller. NULL if the system will not start that many.
EXPORT Pool *moot_open_pool(int threads) {
    Pool *pool = aligned_alloc(CACHE_LINE, whole_lines(sizeof(Pool) + threads * sizeof(pthread_t)));
    if (!pool) return NULL;
    *pool = (Pool){
        .work = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0},
        .done = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0},
        .threads = threads,
    };
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int workers = 0;
    while (workers < threads - 1 && !pthread_create(&pool->workers[workers], &attributes, work, pool))
        workers++;
    pthread_attr_destroy(&attributes);
    if (workers == threads - 1) return pool;
    close_pool(pool, workers);
    return NULL;
}

EXPORT void moot_close_pool(Pool *pool) { close_pool(pool, pool->threads - 1); }
