// Attention on the V100's own tensor-core instruction. As in cores/volta.cuh, the four quad pairs make a 16 x 16 tile:
// bit 2 of the lane picks the rows of one, and bit 3 its columns.
#include "cores/hardware_volta.cuh"
#include "ops/attention/tiles.cuh"

struct Core {
    static constexpr int TILES_M = WARP_M / 16, TILES_N = BLOCK_N / 16, TILES_D = DEPTH / 16;
    static constexpr int STEPS = ceil_div(HEAD_SIZE, 8);
    static constexpr int ROWS = 2 * TILES_M, SCORES = 4 * TILES_N, SUMS = 4 * TILES_D;
    static constexpr int KEY_RUN = 4, SUM_RUN = 8, ROW_LANES = 2 | 8;
    static_assert(DEPTH % 32 == 0, "one read of the values serves two tiles");
    using Eight = Vec<f16, 8>;

    static DEVICE int bit(int index) { return threadIdx.x >> index & 1; }

    const int own_row = threadIdx.x / 32 * WARP_M + 8 * bit(4) + 4 * bit(2) + bit(0), own_key = 8 * bit(3) + 4 * bit(1);
    Eight held[HOLD_QUERIES ? STEPS : 1][TILES_M];
    float scores[TILES_M][TILES_N][8], sums[TILES_M][TILES_D][8] = {};

    // Of a tile's sums, 0, 1, 4 and 5 are one row, and the others the row two further on.
    static DEVICE int slot(int r, int i) { return r % 2 * 2 + i % 2 + i % 4 / 2 * 4; }
    DEVICE int row(int r) const { return own_row + r / 2 * 16 + r % 2 * 2; }
    static DEVICE int key(int i) { return i / 4 * 16 + i % 4; }
    DEVICE float& score(int r, int i) { return scores[r / 2][i / 4][slot(r, i)]; }
    DEVICE float& sum(int r, int i) { return sums[r / 2][i / 4][slot(r, i)]; }

    DEVICE Eight read_queries(int step, int m) const {
        return load<Eight>(query_tile() + (own_row + 2 * bit(1) + 16 * m) * LINE + 8 * step);
    }

    DEVICE Core() {
        if constexpr (HOLD_QUERIES)
            UNROLL for (int step = 0; step < STEPS; ++step)
                UNROLL for (int m = 0; m < TILES_M; ++m) held[step][m] = read_queries(step, m);
    }

    // Which key stands for which column of the instruction is chosen so that a lane's four lie side by side.
    DEVICE void multiply_keys() {
        const f16* own = key_tile() + (own_key + 2 * bit(4) + bit(0)) * LINE;
        UNROLL for (int r = 0; r < ROWS; ++r)
            UNROLL for (int i = 0; i < SCORES; ++i) score(r, i) = 0.0f;
        UNROLL for (int step = 0; step < STEPS; ++step) {
            Eight queries[TILES_M], keys[TILES_N];
            UNROLL for (int m = 0; m < TILES_M; ++m) queries[m] = HOLD_QUERIES ? held[step][m] : read_queries(step, m);
            UNROLL for (int n = 0; n < TILES_N; ++n) keys[n] = load<Eight>(own + 16 * n * LINE + 8 * step);
            UNROLL for (int half = 0; half < 4; half += 2)
                UNROLL for (int n = 0; n < TILES_N; ++n)
                    UNROLL for (int m = 0; m < TILES_M; ++m)
                        mma_8x8x4<true, true>(scores[m][n], queries[m].pairs + half, keys[n].pairs + half);
        }
    }

    // A lane has 4 keys of two rows, and as an operand needs all 16 of one. A trade gives it its quad pair's 8, and a
    // swap the other 8. Each quad pair takes its own first, and reads the values in that order.
    DEVICE void gather_weights(unsigned (&weights)[8], const float (&tile)[8]) const {
        UNROLL for (int i = 0; i < 2; ++i) {
            const unsigned low = pack_singly(tile[4 * i], tile[4 * i + 1]);
            const unsigned high = pack_singly(tile[4 * i + 2], tile[4 * i + 3]);
            trade(weights[i], weights[2 + i], low, high, bit(1), 2);
        }
        UNROLL for (int i = 0; i < 4; ++i) weights[4 + i] = __shfl_xor_sync(0xffffffffu, weights[i], 8);
    }

    DEVICE void multiply_values() {
        const f16* own = value_tile() + threadIdx.x % 4 * LINE + 16 * bit(3) + 8 * bit(4);
        UNROLL for (int n = 0; n < TILES_N; ++n) {
            unsigned weights[TILES_M][8];
            UNROLL for (int m = 0; m < TILES_M; ++m) gather_weights(weights[m], scores[m][n]);
            UNROLL for (int step = 0; step < 4; ++step) {
                const f16* line = own + 8 * (bit(3) ^ step / 2) * LINE + (16 * n + step % 2 * 4) * LINE;
                UNROLL for (int d = 0; d < TILES_D; d += 2) {
                    const Eight values = load<Eight>(line + 16 * d);
                    UNROLL for (int half = 0; half < 2; ++half)
                        UNROLL for (int m = 0; m < TILES_M; ++m)
                            mma_8x8x4<true, false>(sums[m][d + half], weights[m] + 2 * step, values.pairs + 2 * half);
                }
            }
        }
    }

    // Two lanes have alternate pairs of 16 columns. After a trade each has a run of 8.
    template <class Emit>
    DEVICE void drain(int r, Emit emit) {
        UNROLL for (int d = 0; d < TILES_D; d += 2) {
            float run[8];
            UNROLL for (int at = 0; at < 8; at += 4)
                UNROLL for (int i = at; i < at + 2; ++i)
                    trade(run[i], run[i + 2], sum(r, 4 * d + i), sum(r, 4 * d + i + 2), bit(1), 2);
            emit(16 * d + 16 * bit(3) + 8 * bit(1), run);
        }
    }
};

#include "ops/attention/loop.cuh"
