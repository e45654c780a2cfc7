// Matmul: for each group, A is [M][K] and B is [K][N]. The batch axes arrive innermost first, each with the two
// operands' strides in whole matrices; a stride of 0 broadcasts.
#include "cores/main_loop.cuh"

template <bool OF_A, int AXIS = 0>
DEVICE index_t matrix_of(index_t group) {
    constexpr index_t SIZE = SIZES[AXIS], STRIDE = OF_A ? A_STRIDES[AXIS] : B_STRIDES[AXIS];
    if constexpr (AXIS == RANK - 1) {
        return group * STRIDE;
    } else {
        const index_t position = pop_digit<SIZE>(group);
        return position * STRIDE + matrix_of<OF_A, AXIS + 1>(group);
    }
}

struct OperandA : Matrix<M, K, 1, 0, true, A_VEC> {
    static DEVICE index_t line(Group group, index_t m) { return matrix_of<true>(group) * group.rows + m; }
    static DEVICE Row row(Group group, index_t m) { return line(group, m) * K; }
};

struct OperandB : Matrix<N, 1, N, 0, false, B_VEC> {
    static DEVICE index_t line(Group group, index_t n) { return matrix_of<false>(group) * N + n; }
    static DEVICE Row row(Group group, index_t n) { return matrix_of<false>(group) * (K * N) + n; }
};

struct Output {
    static constexpr index_t CHANNELS = N;
    static constexpr bool ALONG_CHANNELS = true;
    static DEVICE Place place(Group group, index_t m, index_t n) { return {(group * group.rows + m) * N + n, n}; }
};

#include "cores/gemm_entries.cuh"
