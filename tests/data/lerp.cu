// y = a + t * (b - a)
#include "cores/common.cuh"

extern "C" __global__ void ENTRY()(const scalar_t* a, const scalar_t* b, const scalar_t* t, scalar_t* y) {
    const index_t i = global_thread_idx<THREADS>();
    if (i < SIZE) y[i] = a[i] + t[i] * (b[i] - a[i]);
}
