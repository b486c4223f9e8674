/* Calls a model on NumPy arrays, with less overhead than ctypes has for each argument. */
#include <stddef.h>
#include <time.h>

#include "model.h"
#include "pool.h"

/* From Python's stable ABI. Its headers need not be installed. */
void *PyEval_SaveThread(void);
void PyEval_RestoreThread(void *);
int PyErr_CheckSignals(void);
void *PyList_GetItem(void *, ptrdiff_t);
void *PyObject_CallFunction(void *, const char *, ...);
void Py_DecRef(void *);
extern char _Py_NoneStruct;

/* `native.Session` has the same fields. */
typedef struct {
    model_context context;
    model_random stream;
    model_fault fault;
    model_status (*run)(const model_plan *, const model_context *, const model_tensor *,
            model_tensor *, model_fault *);
    model_tensor *tensors; /* the inputs, then the outputs */
    int64_t inputs, arrays;
    int64_t data_offset; /* of the data pointer in an array object, its first field */
    double *seconds;     /* for each step, when profiling */
    double clock;        /* when the last step ended */
    double next_poll;    /* when to look for signals again */
    void *thread;
    void *extend; /* a Python function that enlarges the arena to a number of bytes */
} session;

const size_t onnxcc_pool_bytes = sizeof(onnxcc_pool);
void *onnxcc_watch; /* a Python function, which raises an exception to end the run */

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void finished(void *user, int step) {
    session *s = user;
    const double time = now();
    s->seconds[step] += time - s->clock;
    s->clock = time;
}

/* Lets Python run its signal handlers and `onnxcc_watch`, twenty times a second. That takes the GIL,
 * so where other threads make it wait it is done more rarely, and waits stay near 1% of the run. */
static int interrupted(void *user) {
    session *s = user;
    const double time = now();
    if (s->next_poll == 0) s->next_poll = time + 0.05;
    if (time < s->next_poll) return 0;
    PyEval_RestoreThread(s->thread);
    const double pause = 100 * (now() - time);
    s->next_poll = time + (pause < 0.05 ? 0.05 : pause > 0.5 ? 0.5 : pause);
    void *passed = PyErr_CheckSignals() ? NULL : PyObject_CallFunction(onnxcc_watch, NULL);
    const int raised = !passed;
    Py_DecRef(passed);
    s->thread = PyEval_SaveThread();
    return raised;
}

/* If this raises, the arena is still too small. The run then ends, and Python finds the exception. */
static void grow(void *user, int64_t bytes) {
    session *s = user;
    PyEval_RestoreThread(s->thread);
    Py_DecRef(PyObject_CallFunction(s->extend, "L", (long long)bytes));
    s->thread = PyEval_SaveThread();
}

int onnxcc_call(session *s, const model_plan *plan, void *arrays, void *extend) {
    for (int64_t k = 0; k < s->arrays; k++) {
        char *const item = PyList_GetItem(arrays, k); /* None is an optional input that is left out */
        s->tensors[k].data = item == &_Py_NoneStruct ? NULL : *(void **)(item + s->data_offset);
    }
    s->context.parallel = s->context.pool ? onnxcc_pool_run : NULL;
    s->context.uneven = onnxcc_pool_uneven;
    s->context.interrupted = interrupted;
    s->context.finished = s->seconds ? finished : NULL;
    s->context.grow = grow;
    s->extend = extend;
    s->context.user = s;
    s->context.random = &s->stream;
    s->next_poll = 0;
    s->thread = PyEval_SaveThread();
    s->clock = s->seconds ? now() : 0;
    const model_status status = s->run(plan, &s->context, s->tensors, s->tensors + s->inputs, &s->fault);
    PyEval_RestoreThread(s->thread);
    return status;
}
