// A warp's share of the product on tensor cores, through WMMA (sm_70 and later).
#include "cores/hardware_wmma.cuh"
#include "cores/tensor_tile.cuh"

template <class TileA, class TileB>
struct Core {
    static constexpr int STEP_K = 16, TILES_M = WARP_M / 16, TILES_N = WARP_N / 16;
    static constexpr int SUMS = 8 * TILES_M * TILES_N, RUN = 4, STAGING_BYTES = SLICE_THREADS / 32 * 1024;
    // A fragment takes 8 registers, so a large warp tile has no room for a second set.
    static constexpr bool PRELOADS = TILES_M + TILES_N <= 6;
    // On sm_70 no padding keeps a K-major A free of conflicts. Where it can, it becomes the B of the transposed product.
    static constexpr bool SWAPS = TileA::K_MAJOR && !TileB::K_MAJOR;

    struct Fragment { unsigned a[TILES_M][8], b[TILES_N][8]; };

    Warp warp;
    float sums[TILES_M][TILES_N][8] = {};

    DEVICE Core(Warp warp) : warp(warp) {}

    template <class Tile, bool AS_A>
    static DEVICE void read_tile(unsigned (&f)[8], const f16* tile) {
        if constexpr (AS_A) wmma_load_a<Tile::K_MAJOR>(f, tile, Tile::STRIDE);
        else wmma_load_b<Tile::K_MAJOR>(f, tile, Tile::STRIDE);
    }

    DEVICE void read(Fragment& f, const f16* smem_a, const f16* smem_b, int k) const {
        smem_a += TileA::offset(warp.m, warp.k), smem_b += TileB::offset(warp.n, warp.k);
        UNROLL for (int i = 0; i < TILES_M; ++i) read_tile<TileA, !SWAPS>(f.a[i], smem_a + TileA::offset(16 * i, k));
        UNROLL for (int j = 0; j < TILES_N; ++j) read_tile<TileB, SWAPS>(f.b[j], smem_b + TileB::offset(16 * j, k));
    }

    DEVICE void multiply(const Fragment& f) {
        UNROLL for (int i = 0; i < TILES_M; ++i)
            UNROLL for (int j = 0; j < TILES_N; ++j) {
                if constexpr (SWAPS) wmma_multiply<TileB::K_MAJOR, TileA::K_MAJOR>(sums[i][j], f.b[j], f.a[i]);
                else wmma_multiply<TileA::K_MAJOR, TileB::K_MAJOR>(sums[i][j], f.a[i], f.b[j]);
            }
    }

    DEVICE float& sum(int index) { return sums[index / 8 / TILES_N][index / 8 % TILES_N][index % 8]; }

    DEVICE Spot spot(int r) const {
        return {warp.m + r / 2 / TILES_N * 16 + r % 2 * 8 + int(warp.lane / 4),
                warp.n + r / 2 % TILES_N * 16 + int(warp.lane % 4) * RUN};
    }

    // A fragment's layout is unspecified, so each passes through 1 KB of shared memory to reach a known one.
    template <class Emit>
    DEVICE void drain(Emit emit) {
        float* staging = reinterpret_cast<float*>(dynamic_shared()) + threadIdx.x / 32 * 256;
        UNROLL for (int tile = 0; tile < TILES_M * TILES_N; ++tile) {
            if constexpr (SWAPS) wmma_store_transposed(staging, sums[tile / TILES_N][tile % TILES_N], 16);
            else wmma_store(staging, sums[tile / TILES_N][tile % TILES_N], 16);
            __syncwarp();  // the tile is stored
            UNROLL for (int half = 0; half < 2; ++half)
                emit(2 * tile + half, load<Vec<float, RUN>>(staging + half * 128 + warp.lane * RUN).items);
            __syncwarp();
        }
    }
};
