// Attention on tensor cores through ldmatrix and mma.sync (sm_75 and later). Two tiles of scores lie in registers just
// as the second product wants its first operand.
#include "cores/hardware_chained.cuh"
#include "cores/hardware_mma.cuh"
#include "ops/attention/tiles.cuh"

DEVICE void mma_in_two_steps(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    mma_16x8x8(c, a[0], a[1], b0);
    mma_16x8x8(c, a[2], a[3], b1);
}

struct Core {
    static constexpr int TILES_M = WARP_M / 16, TILES_N = BLOCK_N / 8, TILES_D = DEPTH / 8, STEPS = DEPTH / 16;
    static constexpr int ROWS = 2 * TILES_M, SCORES = 2 * TILES_N, SUMS = 2 * TILES_D;
    static constexpr int KEY_RUN = 2, SUM_RUN = 4, ROW_LANES = 3;

    const int lane = threadIdx.x % 32, first_row = threadIdx.x / 32 * WARP_M, own_key = lane % 4 * 2;
    unsigned held[HOLD_QUERIES ? STEPS : 1][TILES_M][4];
    float scores[TILES_M][TILES_N][4], sums[TILES_M][TILES_D][4] = {};

    DEVICE int row(int r) const { return first_row + lane / 4 + 8 * r; }
    static DEVICE int key(int i) { return i / 2 * 8 + i % 2; }
    DEVICE float& score(int r, int i) { return scores[r / 2][i / 2][r % 2 * 2 + i % 2]; }
    DEVICE float& sum(int r, int i) { return sums[r / 2][i / 2][r % 2 * 2 + i % 2]; }

    // The quarters of 16 lines by 16 columns, down and then across.
    template <bool TRANSPOSE>
    DEVICE void read(unsigned (&quarters)[4], const scalar_t* tile, int line, int column) const {
        load_matrices<TRANSPOSE>(quarters, tile + (lane % 16 * LINE + lane / 16 * 8) + (line * LINE + column));
    }

    DEVICE void read_queries(unsigned (&queries)[TILES_M][4], int step) const {
        UNROLL for (int m = 0; m < TILES_M; ++m) read<false>(queries[m], query_tile(), first_row + 16 * m, 16 * step);
    }

    DEVICE Core() {
        if constexpr (HOLD_QUERIES) UNROLL for (int step = 0; step < STEPS; ++step) read_queries(held[step], step);
    }

    DEVICE void multiply_keys() {
        UNROLL for (int r = 0; r < ROWS; ++r)
            UNROLL for (int i = 0; i < SCORES; ++i) score(r, i) = 0.0f;
        UNROLL for (int step = 0; step < STEPS; ++step) {
            auto& queries = held[HOLD_QUERIES ? step : 0];
            if constexpr (!HOLD_QUERIES) read_queries(queries, step);
            UNROLL for (int n = 0; n < TILES_N; n += 2) {
                // Across and then down, so that each operand's two registers are neighbours.
                unsigned keys[4];
                const int own = (lane % 8 + lane / 16 * 8) * LINE + lane / 8 % 2 * 8;
                load_matrices<false>(keys, key_tile() + own + (8 * n * LINE + 16 * step));
                UNROLL for (int half = 0; half < 2; ++half)
                    UNROLL for (int m = 0; m < TILES_M; ++m)
                        MMA_INSTRUCTION(scores[m][n + half], queries[m], keys[2 * half], keys[2 * half + 1]);
            }
        }
    }

    DEVICE void multiply_values() {
        UNROLL for (int n = 0; n < TILES_N; n += 2) {
            unsigned weights[TILES_M][4];
            UNROLL for (int m = 0; m < TILES_M; ++m)
                UNROLL for (int i = 0; i < 4; ++i)
                    weights[m][i] = PACK(scores[m][n + i / 2][i % 2 * 2], scores[m][n + i / 2][i % 2 * 2 + 1]);
            UNROLL for (int d = 0; d < TILES_D; d += 2) {
                unsigned values[4];
                read<true>(values, value_tile(), 8 * n, 8 * d);
                UNROLL for (int half = 0; half < 2; ++half)
                    UNROLL for (int m = 0; m < TILES_M; ++m)
                        MMA_INSTRUCTION(sums[m][d + half], weights[m], values[2 * half], values[2 * half + 1]);
            }
        }
    }

    // A lane holds pairs. After a trade with its neighbour it has runs of four, and four lanes fill a sector.
    template <class Emit>
    DEVICE void drain(int r, Emit emit) {
        UNROLL for (int at = 0; at < SUMS; at += 4) {
            float run[4];
            UNROLL for (int i = 0; i < 2; ++i)
                trade(run[i], run[i + 2], sum(r, at + i), sum(r, at + i + 2), lane % 2, 1);
            emit(4 * at + lane % 2 * 8 + lane % 4 / 2 * 4, run);
        }
    }
};

#include "ops/attention/loop.cuh"
