// A warp's share of the product on the float32 units: each thread sums THREAD_M x THREAD_N outputs in registers.
#include "cores/warp.cuh"

using stored_t = float;  // narrower operands are widened on their way into shared memory

// Shared memory holds [k][row], so that a thread reads several rows in one access.
template <class Operand, int ROWS_>
struct SharedTile {
    static constexpr int ROWS = ROWS_;
    static constexpr bool TRANSPOSES = Operand::K_MAJOR;
    static constexpr int MAX_LINE_THREADS = TRANSPOSES ? 8 : THREADS;
    // Threads that store the same row at different k are shifted into different banks.
    static constexpr int SKEW = TRANSPOSES ? 32 / smaller(BLOCK_K / Operand::VEC, 8) : 0;
    static constexpr int SIZE = BLOCK_K * ROWS + BLOCK_K / Operand::VEC * SKEW;

    static DEVICE int offset(int row, int k) { return k * ROWS + int(unsigned(k) / Operand::VEC) * SKEW + row; }
    static DEVICE int line_offset(int line, int at) { return TRANSPOSES ? offset(line, at) : offset(at, line); }
    static DEVICE int store_offset(int line, int at, int lines_on, int further) {
        return line_offset(line, at) + line_offset(lines_on, further);
    }
    static DEVICE int spread(int line) { return line; }
};

template <class TileA, class TileB>
struct Core {
    static constexpr int STEP_K = 1, SUMS = THREAD_M * THREAD_N, STAGING_BYTES = 0;
    static constexpr bool PRELOADS = true;
    static constexpr int LANES_M = WARP_M / THREAD_M, LANES_N = WARP_N / THREAD_N;
    // A thread's rows come in runs of one access, interleaved with those of the other lanes.
    static constexpr int RUN_M = run_of(THREAD_M), RUN = run_of(THREAD_N);
    static_assert(LANES_M * LANES_N == 32, "the thread tiles must fill the warp tile");
    static_assert(LANES_M % 2 == 0, "lanes are paired along M");

    struct Fragment {
        Vec<float, RUN_M> a[THREAD_M / RUN_M];
        Vec<float, RUN> b[THREAD_N / RUN];
    };

    int first_m, first_n, first_k;
    float sums[THREAD_M][THREAD_N] = {};

    // Each four lanes form a 2 x 2 square, so that pairs of them share every read.
    DEVICE Core(Warp warp)
        : first_m(warp.m + (warp.lane % 2 + warp.lane / (2 * LANES_N) * 2) * RUN_M),
          first_n(warp.n + warp.lane / 2 % LANES_N * RUN), first_k(warp.k) {}

    DEVICE void read(Fragment& f, const float* smem_a, const float* smem_b, int k) const {
        smem_a += TileA::offset(first_m, first_k), smem_b += TileB::offset(first_n, first_k);
        UNROLL for (int i = 0; i < THREAD_M / RUN_M; ++i)
            f.a[i] = load<Vec<float, RUN_M>>(smem_a + TileA::offset(i * LANES_M * RUN_M, k));
        UNROLL for (int j = 0; j < THREAD_N / RUN; ++j)
            f.b[j] = load<Vec<float, RUN>>(smem_b + TileB::offset(j * LANES_N * RUN, k));
    }

    DEVICE void multiply(const Fragment& f) {
        UNROLL for (int i = 0; i < THREAD_M; ++i)
            UNROLL for (int j = 0; j < THREAD_N; ++j)
                sums[i][j] += f.a[i / RUN_M].get(i % RUN_M) * f.b[j / RUN].get(j % RUN);
    }

    DEVICE float& sum(int index) { return sums[index / THREAD_N][index % THREAD_N]; }

    // A thread's sums leave in runs of RUN along n: drain calls emit(r, sums) for each in order, and run r lies at spot(r).
    DEVICE Spot spot(int r) const {
        const int i = r * RUN / THREAD_N, j = r * RUN % THREAD_N;
        return {first_m + i / RUN_M * LANES_M * RUN_M + i % RUN_M, first_n + j * LANES_N};
    }

    template <class Emit>
    DEVICE void drain(Emit emit) {
        UNROLL for (int r = 0; r < SUMS / RUN; ++r) emit(r, &sum(r * RUN));
    }
};
