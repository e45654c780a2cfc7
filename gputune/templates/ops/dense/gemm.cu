// Dense: A is the input, [M][K], and B the weight, [N][K].
#include "cores/main_loop.cuh"

using OperandA = Matrix<M, K, 1, 0, true, A_VEC>;

// Quantized weights are located by their row alone.
struct OperandB : Matrix<N, QUANTIZED ? 1 : K, 1, 0, true, B_VEC> {
    static DEVICE Row row(index_t group, index_t n) { return Matrix::row(group, weight_row(n)); }
    static DEVICE index_t line(index_t, index_t n) { return weight_row(n); }
};

struct Output {
    static constexpr index_t CHANNELS = N;
    static constexpr bool ALONG_CHANNELS = true;
    static DEVICE Place place(index_t, index_t m, index_t n) { return {m * N + n, n}; }
};

#include "cores/gemm_entries.cuh"
