// Scales each row of x to unit length. One block takes one row; THREADS, UNROLL and COLUMNS come from the preamble.
extern "C" __global__ void row_norm(const float* __restrict__ x, float* __restrict__ y) {
    __shared__ float warp_sums[THREADS / 32];
    const int row = blockIdx.x * COLUMNS;

    float sum = 0.0f;
#pragma unroll UNROLL
    for (int i = threadIdx.x; i < COLUMNS; i += THREADS) sum += x[row + i] * x[row + i];
    for (int mask = 16; mask; mask /= 2) sum += __shfl_xor_sync(0xffffffffu, sum, mask);
    if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = sum;
    __syncthreads();

    float total = 0.0f;
    for (int warp = 0; warp < THREADS / 32; ++warp) total += warp_sums[warp];
    for (int i = threadIdx.x; i < COLUMNS; i += THREADS) y[row + i] = x[row + i] * rsqrtf(total);
}
