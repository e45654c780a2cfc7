// A warp's share of the product on tensor cores, through ldmatrix and mma.sync (sm_80 and later).
#include "cores/hardware_mma.cuh"
#include "cores/tensor_tile.cuh"

template <class TileA, class TileB>
struct Core {
    static constexpr int STEP_K = 16;
    static constexpr bool PRELOADS = true;
    static constexpr int TILES_M = WARP_M / 16, TILES_N = WARP_N / 16;

    // The four 8 x 8 quarters of a 16 x 16 tile, as (row, k): (0, 0), (8, 0), (0, 8), (8, 8).
    struct Fragment { unsigned a[TILES_M][4], b[TILES_N][4]; };

    int warp_m, warp_n, lane_idx;
    float sums[TILES_M][2 * TILES_N][4] = {};

    DEVICE Core(int warp_m, int warp_n, unsigned lane_idx) : warp_m(warp_m), warp_n(warp_n), lane_idx(lane_idx) {}

    template <class Tile>
    DEVICE void read_tile(unsigned (&quarters)[4], const f16* smem, int row, int k) const {
        const int corner = Tile::offset(row + lane_idx / 8 % 2 * 8, k + lane_idx / 16 * 8);
        load_matrices<!Tile::K_MAJOR>(quarters, smem + corner + lane_idx % 8 * Tile::STRIDE);
    }

    DEVICE void read(Fragment& f, const f16* smem_a, const f16* smem_b, int k) const {
        UNROLL for (int i = 0; i < TILES_M; ++i) read_tile<TileA>(f.a[i], smem_a, warp_m + 16 * i, k);
        UNROLL for (int j = 0; j < TILES_N; ++j) read_tile<TileB>(f.b[j], smem_b, warp_n + 16 * j, k);
    }

    DEVICE void multiply(const Fragment& f) {
        UNROLL for (int i = 0; i < TILES_M; ++i)
            UNROLL for (int j = 0; j < 2 * TILES_N; ++j)
                mma_16x8x16(sums[i][j], f.a[i], f.b[j / 2][j % 2], f.b[j / 2][j % 2 + 2]);
    }

    static constexpr int RUN = 2;

    template <class Emit>
    DEVICE void drain(Emit emit) const {
        UNROLL for (int i = 0; i < TILES_M; ++i)
            UNROLL for (int half = 0; half < 2; ++half)
                UNROLL for (int j = 0; j < 2 * TILES_N; ++j)
                    emit(warp_m + 16 * i + 8 * half + lane_idx / 4, warp_n + 8 * j + lane_idx % 4 * RUN,
                         &sums[i][j][RUN * half]);
    }
};
