/* A small pool of threads, for the hooks of a model's context. It never allocates. */
#ifndef ONNXCC_POOL_H
#define ONNXCC_POOL_H

#include <pthread.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ONNXCC_MOST_THREADS 256

typedef void onnxcc_task(void *step, int64_t index, int worker);

/* Every field is private. The padding keeps what different threads write on separate cache lines. */
typedef struct onnxcc_pool {
    struct onnxcc_worker {
        uint32_t pieces; /* the first that is left of its share, and in the upper half the end */
        struct onnxcc_pool *pool;
        pthread_t thread;
        int64_t piece_nanoseconds; /* on average in the last step, if that was timed */
        char padding[96];
    } workers[ONNXCC_MOST_THREADS];
    onnxcc_task *task;
    void *step;
    int threads, round, stopping, timing, uneven;
    int speed[ONNXCC_MOST_THREADS]; /* by which work is shared */
    char padding[128];
    int unfinished, sleepers, busy;
    int measured_speed[ONNXCC_MOST_THREADS];
    pthread_mutex_t mutex;
    pthread_cond_t wake;
} onnxcc_pool;

/* The caller counts as one of the threads. If fewer can be started, the work is shared among those. */
void onnxcc_pool_start(onnxcc_pool *pool, int threads);
void onnxcc_pool_stop(onnxcc_pool *pool);

/* Any thread may call this. While the pool is busy with one, the others do their work themselves. */
void onnxcc_pool_run(void *pool, onnxcc_task *task, void *step, int64_t count);

/* For the context's `uneven` hook: whether some of the threads have lately been much slower. */
int onnxcc_pool_uneven(void *pool);

#ifdef __cplusplus
}
#endif
#endif
