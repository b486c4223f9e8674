/* Tensors arrive dense and row-major, so a reshape is a copy. */
static int user_reshape(const float *data, int64_t count, float *reshaped) {
    for (int64_t k = 0; k < count; k++) reshaped[k] = data[k];
    return 0;
}
