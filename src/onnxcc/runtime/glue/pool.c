#ifndef _POSIX_C_SOURCE
#define _POSIX_C_SOURCE 200809L
#endif
#include "pool.h"

#include <sched.h>
#include <string.h>
#include <time.h>

#define SPINS 8000 /* about 0.2 ms: steps follow each other faster than a thread wakes */
#define FULL_SPEED 1024
#define SLOW (FULL_SPEED * 3 / 4) /* a smaller difference may be noise, and is left to stealing */
#define TIMED_EVERY 5             /* steps, while the threads seem equal */
#define SHORTEST_TIMED 4000       /* nanoseconds for a piece */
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

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* A worker takes its own pieces from the front, so that it keeps to the same part of each tensor,
 * and then other workers' from the back. It leaves those of a worker whose speed is above `speed`,
 * who will finish them sooner. Once it holds a piece, the job cannot end or change. */
static void work(onnxcc_pool *pool, int self, int speed) {
    const int threads = LOAD(pool->threads);
    int done = 0;
    int64_t start = 0;
    __builtin_prefetch(LOAD(pool->step)); /* it comes from another core, as the pieces do */
    for (int k = 0; k < threads; k++) {
        const int owner = (self + k) % threads;
        if (k && LOAD(pool->speed[owner]) > speed) continue;
        uint32_t *pieces = &pool->workers[owner].pieces;
        for (uint32_t seen = LOAD(*pieces); (seen & 0xffff) < seen >> 16; seen = LOAD(*pieces)) {
            const uint32_t rest = k ? seen - 0x10000 : seen + 1;
            if (!__atomic_compare_exchange_n(pieces, &seen, rest, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
                continue;
            if (!done && pool->timing) start = nanoseconds();
            pool->task(pool->step, k ? rest >> 16 : seen & 0xffff, self);
            done++;
        }
    }
    if (!done) return;
    if (pool->timing) pool->workers[self].piece_nanoseconds = (nanoseconds() - start) / done;
    ADD(pool->unfinished, -done);
}

/* Moves each worker's speed towards what the last step showed, beside the quickest worker's. Cores
 * are not asked what they are, since the system moves threads among them and throttles them. One
 * that did nothing drifts back to full speed, so that it is tried again. */
static void learn_speeds(onnxcc_pool *pool) {
    int64_t least = INT64_MAX;
    int timed = 0, best = 1, uneven = 0;
    for (int k = 0; k < pool->threads; k++) {
        const int64_t time = pool->workers[k].piece_nanoseconds;
        timed += time > 0;
        if (time > 0 && time < least) least = time;
    }
    for (int k = 0; k < pool->threads; k++) {
        const int64_t time = pool->workers[k].piece_nanoseconds;
        int *const measured = &pool->measured_speed[k];
        if (time <= 0) *measured += *measured < FULL_SPEED;
        else if (timed > 1 && least >= SHORTEST_TIMED) *measured += ((int)(FULL_SPEED * least / time) - *measured) / 8;
        pool->workers[k].piece_nanoseconds = 0;
        if (*measured > best) best = *measured;
    }
    for (int k = 0; k < pool->threads; k++) {
        const int relative = FULL_SPEED * pool->measured_speed[k] / best;
        const int speed = relative < SLOW ? relative | 1 : FULL_SPEED;
        if (speed != pool->speed[k]) STORE(pool->speed[k], speed);
        uneven |= speed < FULL_SPEED;
    }
    if (uneven != pool->uneven) STORE(pool->uneven, uneven);
}

/* Gives each worker a run of pieces in proportion to its speed. Each piece that is left over goes to
 * the worker who would finish it first, so a slow one gets nothing of a step that has few. */
static void share(onnxcc_pool *pool, int count) {
    const int threads = pool->threads, *const speed = pool->speed;
    int shares[ONNXCC_MOST_THREADS], total = 0, left = count;
    for (int k = 0; k < threads; k++) total += speed[k];
    for (int k = 0; k < threads; k++) {
        shares[k] = pool->uneven ? count * speed[k] / total : count * (k + 1) / threads - count * k / threads;
        left -= shares[k];
    }
    for (; left > 0; left--) {
        int first = 0;
        for (int k = 1; k < threads; k++)
            if ((shares[k] + 1) * speed[first] < (shares[first] + 1) * speed[k]) first = k;
        shares[first]++;
    }
    for (int k = 0, begin = 0; k < threads; begin += shares[k++])
        STORE(pool->workers[k].pieces, (uint32_t)begin | (uint32_t)(begin + shares[k]) << 16);
}

static void *serve(void *argument) {
    struct onnxcc_worker *worker = argument;
    onnxcc_pool *pool = worker->pool;
    const int self = (int)(worker - pool->workers);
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
        work(pool, self, LOAD(pool->speed[self]));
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
    for (int k = 0; k < ONNXCC_MOST_THREADS; k++) pool->speed[k] = pool->measured_speed[k] = FULL_SPEED;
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
    pool->timing = pool->uneven || (unsigned)pool->round % TIMED_EVERY == 0;
    STORE(pool->step, step);
    STORE(pool->unfinished, (int)count);
    share(pool, (int)count);
    announce(pool);
    work(pool, 0, pool->speed[0]);
    for (int spin = 0; spin < SPINS && LOAD(pool->unfinished); spin++) relax();
    if (pool->uneven) work(pool, 0, FULL_SPEED); /* a quick worker may be kept from running */
    while (LOAD(pool->unfinished)) sched_yield();
    if (pool->timing) learn_speeds(pool);
    STORE(pool->busy, 0);
}

int onnxcc_pool_uneven(void *pool) { return LOAD(((onnxcc_pool *)pool)->uneven); }
