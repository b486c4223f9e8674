#include "pool.h"

#include <sched.h>
#include <string.h>

#define SPINS 8000 /* about 0.2 ms: steps follow each other faster than a thread wakes */
#define LOAD(x) __atomic_load_n(&(x), __ATOMIC_SEQ_CST)
#define STORE(x, value) __atomic_store_n(&(x), value, __ATOMIC_RELEASE)
#define ADD(x, value) __atomic_add_fetch(&(x), value, __ATOMIC_SEQ_CST)

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__) || (defined(__arm__) && __ARM_ARCH >= 7)
    __asm__ volatile("isb");
#endif
}

/* A worker takes its own pieces from the front, so that it keeps to the same part of each tensor,
 * and then other workers' from the back. Once it holds a piece, the job cannot end or change. */
static void work(onnxcc_pool *pool, int self) {
    const int threads = LOAD(pool->threads);
    int done = 0;
    __builtin_prefetch(LOAD(pool->step)); /* it comes from another core, as the pieces do */
    for (int k = 0; k < threads; k++) {
        uint32_t *pieces = &pool->workers[(self + k) % threads].pieces;
        for (uint32_t seen = LOAD(*pieces); (seen & 0xffff) < seen >> 16; seen = LOAD(*pieces)) {
            const uint32_t rest = k ? seen - 0x10000 : seen + 1;
            if (!__atomic_compare_exchange_n(pieces, &seen, rest, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
                continue;
            pool->task(pool->step, k ? rest >> 16 : seen & 0xffff, self);
            done++;
        }
    }
    if (done) ADD(pool->unfinished, -done);
}

static void *serve(void *argument) {
    struct onnxcc_worker *worker = argument;
    onnxcc_pool *pool = worker->pool;
    for (int seen = 0;;) {
        for (int spin = 0; spin < SPINS && LOAD(pool->round) == seen; spin++) relax();
        if (LOAD(pool->round) == seen) {
            pthread_mutex_lock(&pool->mutex);
            ADD(pool->sleepers, 1);
            while (LOAD(pool->round) == seen) pthread_cond_wait(&pool->wake, &pool->mutex);
            ADD(pool->sleepers, -1);
            pthread_mutex_unlock(&pool->mutex);
        }
        seen = LOAD(pool->round);
        if (LOAD(pool->stopping)) return NULL;
        work(pool, (int)(worker - pool->workers));
    }
}

static void announce(onnxcc_pool *pool) {
    ADD(pool->round, 1);
    if (LOAD(pool->sleepers)) {
        pthread_mutex_lock(&pool->mutex);
        pthread_cond_broadcast(&pool->wake);
        pthread_mutex_unlock(&pool->mutex);
    }
}

void onnxcc_pool_start(onnxcc_pool *pool, int threads) {
    memset(pool, 0, sizeof *pool);
    pthread_mutex_init(&pool->mutex, NULL);
    pthread_cond_init(&pool->wake, NULL);
    int started = 1;
    for (; started < threads && started < ONNXCC_MOST_THREADS; started++) {
        struct onnxcc_worker *worker = &pool->workers[started];
        worker->pool = pool;
        if (pthread_create(&worker->thread, NULL, serve, worker)) break;
    }
    STORE(pool->threads, started);
}

void onnxcc_pool_stop(onnxcc_pool *pool) {
    STORE(pool->stopping, 1);
    announce(pool);
    for (int k = 1; k < pool->threads; k++) pthread_join(pool->workers[k].thread, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->mutex);
}

void onnxcc_pool_run(void *argument, onnxcc_task *task, void *step, int64_t count) {
    onnxcc_pool *pool = argument;
    if (count > 0xffff || __atomic_exchange_n(&pool->busy, 1, __ATOMIC_ACQUIRE)) {
        for (int64_t index = 0; index < count; index++) task(step, index, 0);
        return;
    }
    pool->task = task;
    STORE(pool->step, step);
    STORE(pool->unfinished, (int)count);
    for (int64_t k = 0, n = pool->threads; k < n; k++)
        STORE(pool->workers[k].pieces, (uint32_t)(count * k / n | count * (k + 1) / n << 16));
    announce(pool);
    work(pool, 0);
    for (int spin = 0; LOAD(pool->unfinished);) {
        if (spin < SPINS) spin++, relax();
        else sched_yield();
    }
    STORE(pool->busy, 0);
}
