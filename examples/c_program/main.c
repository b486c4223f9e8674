/* Calls an exported model on images of two sizes, with two threads and a count that the data decides. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "pool.h"
#include "spots.h"

static onnxcc_pool pool;
enum { THREADS = 2 };

static int complain(const spots_fault *fault) {
    char text[256];
    fprintf(stderr, "error: %s\n", spots_fault_text(fault, text, sizeof text));
    return 1;
}

/* Prints where the spots are. With one size of image, the plan and the arena would be kept. */
static int print_spots(float *image, int height, int width) {
    float threshold = 0.5f;
    spots_tensor inputs[SPOTS_INPUTS] = {
        [SPOTS_INPUT_IMAGE] = {image, {1, 1, height, width}},
        [SPOTS_INPUT_THRESHOLD] = {&threshold, {0}},
    };
    spots_tensor outputs[SPOTS_OUTPUTS];
    spots_plan plan;
    spots_fault fault;
    if (spots_make_plan(&plan, THREADS, inputs, outputs, &fault) != SPOTS_OK) return complain(&fault);

    const spots_context context = {
        .weights = spots_weights,
        .arena = aligned_alloc(SPOTS_ALIGNMENT, (size_t)plan.arena_bytes),
        .arena_bytes = plan.arena_bytes,
        .parallel = onnxcc_pool_run,
        .pool = &pool,
    };
    const spots_status status = spots_run(&plan, &context, inputs, outputs, &fault);
    if (status == SPOTS_OK) {
        /* Only the run can tell this output's shape, so it is left in the arena. */
        const spots_tensor *found = &outputs[SPOTS_OUTPUT_PLACES];
        const int64_t *place = found->data;
        printf("%d x %d:", height, width);
        for (int64_t k = 0; k < found->shape[0]; k++, place += 2) printf(" (%d, %d)", (int)place[0], (int)place[1]);
        printf("\n");
    }
    free(context.arena);
    return status == SPOTS_OK ? 0 : complain(&fault);
}

/* Draws a spot every 40 pixels down the diagonal. */
static void draw(float *image, int height, int width) {
    for (int y = 0; y < height; y++)
        for (int x = 0; x < width; x++) {
            const int centre = y / 40 * 40 + 20;
            image[y * width + x] = expf(-(float)((y - centre) * (y - centre) + (x - centre) * (x - centre)) / 18);
        }
}

int main(void) {
    static float image[120 * 160];
    int failed = 0;
    onnxcc_pool_start(&pool, THREADS);
    for (int height = 40; height <= 120; height += 80) {
        draw(image, height, height * 4 / 3);
        failed |= print_spots(image, height, height * 4 / 3);
    }
    onnxcc_pool_stop(&pool);
    return failed;
}
