/* Multiply-adds on registers alone, in enough independent chains to keep every unit busy. */
typedef float vector __attribute__((vector_size(4 * LANES)));

__attribute__((min_vector_width(32 * LANES))) /* or Clang may split each vector in two */
float multiply_adds(long rounds, float factor, float term) {
    vector sums[CHAINS], total = {0};
    for (int k = 0; k < CHAINS; k++) sums[k] = total + (float)k;
    for (long round = 0; round < rounds; round++) {
#pragma unroll
        for (int k = 0; k < CHAINS; k++) sums[k] = sums[k] * factor + term;
    }
    for (int k = 0; k < CHAINS; k++) total += sums[k];
    float result = 0;
    for (int lane = 0; lane < LANES; lane++) result += total[lane];
    return result;
}
