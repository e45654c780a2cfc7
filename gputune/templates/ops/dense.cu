// Dense: A is the input, [M][K], and B the weight, [N][K].
#include "cores/epilogue.cuh"
#include "cores/main_loop.cuh"

using OperandA = Matrix<M, K, 1, 0, true, A_VEC>;
using OperandB = Matrix<N, K, 1, 0, true, B_VEC>;

DEVICE void finish(const Epilogue& epilogue, index_t, index_t m, index_t n, const float* sums) {
    epilogue.write<WRITE_VEC, true>(m * N + n, n, sums);
}

#include "cores/gemm_entries.cuh"
