// A warp's share of the product on tensor cores, through ldmatrix and mma.sync (sm_80 and later).
// The elements are float16, bfloat16, or float32 that the loader has rounded to TF32.
#include "cores/hardware_mma.cuh"
#include "cores/tensor_tile.cuh"

template <class TileA, class TileB>
struct Core {
    static constexpr bool TF32 = sizeof(stored_t) == 4, PRELOADS = true;
    static constexpr int STEP_K = 32 / sizeof(stored_t), TILES_M = WARP_M / 16, TILES_N = WARP_N / 16;
    static constexpr int SUMS = 8 * TILES_M * TILES_N, RUN = 4, STAGING_BYTES = 0;

    // The four quarters of 16 rows by a step: the first rows, the last rows, and both again half a step on.
    struct Fragment { unsigned a[TILES_M][4], b[TILES_N][4]; };

    Warp warp;
    float sums[TILES_M][TILES_N][8] = {};

    DEVICE Core(Warp warp) : warp(warp) {}

    template <class Tile>
    DEVICE void read_tile(unsigned (&quarters)[4], const stored_t* smem, int first_row, int row, int k) const {
        smem += Tile::offset(row, k);
        if constexpr (TF32 && !Tile::K_MAJOR) {  // ldmatrix transposes only 16-bit elements
            smem += Tile::offset(first_row + warp.lane / 4, warp.k + warp.lane % 4);
            UNROLL for (int i = 0; i < 4; ++i) quarters[i] = load<unsigned>(smem + Tile::offset(i % 2 * 8, i / 2 * 4));
        } else {
            const int line = warp.lane % 8, own_row = first_row + warp.lane / 8 % 2 * 8 + (Tile::K_MAJOR ? line : 0);
            const int own_k = warp.k + warp.lane / 16 * (STEP_K / 2) + (Tile::K_MAJOR ? 0 : line);
            load_matrices<!Tile::K_MAJOR>(quarters, smem + Tile::offset(own_row, own_k));
        }
    }

    // Where a word of a fragment lies in its step.
    DEVICE int depth_of(int word) const { return (word / 2 * 4 + warp.lane % 4) * (STEP_K / 8); }

    DEVICE void read(Fragment& f, const stored_t* smem_a, const stored_t* smem_b, int k) const {
        UNROLL for (int i = 0; i < TILES_M; ++i) read_tile<TileA>(f.a[i], smem_a, warp.m, 16 * i, k);
        UNROLL for (int j = 0; j < TILES_N; ++j) read_tile<TileB>(f.b[j], smem_b, warp.n, 16 * j, k);
    }

    static DEVICE void multiply_row(float (&c)[TILES_N][8], const unsigned (&a)[4], const unsigned (&b)[TILES_N][4]) {
        UNROLL for (int j = 0; j < 2 * TILES_N; ++j)
            MMA_INSTRUCTION(*reinterpret_cast<float (*)[4]>(c[j / 2] + j % 2 * 4), a, b[j / 2][j % 2], b[j / 2][j % 2 + 2]);
    }

    DEVICE void multiply(const Fragment& f) {
        UNROLL for (int i = 0; i < TILES_M; ++i) multiply_row(sums[i], f.a[i], f.b);
    }

    DEVICE float& sum(int index) { return sums[index / 8 / TILES_N][index / 8 % TILES_N][index % 8]; }

    DEVICE Spot spot_of_sum(int index) const {
        return {warp.m + index / 8 / TILES_N * 16 + index % 4 / 2 * 8 + int(warp.lane / 4),
                warp.n + index / 4 % (2 * TILES_N) * 8 + int(warp.lane % 4 * 2) + index % 2};
    }

    DEVICE Spot spot(int r) const {
        return {warp.m + r / TILES_N * 8 + int(warp.lane / 4),
                warp.n + r % TILES_N * 16 + int(warp.lane % 2 * 8 + warp.lane % 4 / 2 * 4)};
    }

    // A lane holds pairs. After a trade with its neighbour it has runs of four, and four lanes fill a sector.
    template <class Emit>
    DEVICE void drain(Emit emit) {
        UNROLL for (int r = 0; r < SUMS / RUN; ++r) {
            const int i = r / TILES_N / 2, pair = r / TILES_N % 2 * 2, j = r % TILES_N;
            float run[RUN];
            trade_pairs(run, sums[i][j] + pair, sums[i][j] + 4 + pair, warp.lane % 2, 1);
            emit(r, run);
        }
    }
};
