// A warp's share of the product on tensor cores, through WMMA (sm_70 and later).
#include "cores/hardware_wmma.cuh"
#include "cores/tensor_tile.cuh"

template <class TileA, class TileB>
struct Core {
    static constexpr int STEP_K = 16;
    static constexpr int TILES_M = WARP_M / 16, TILES_N = WARP_N / 16;
    // A fragment takes 8 registers, so a large warp tile has no room for a second set.
    static constexpr bool PRELOADS = TILES_M * TILES_N <= 8;

    struct Fragment { unsigned a[TILES_M][8], b[TILES_N][8]; };

    int warp_m, warp_n, lane_idx;
    float sums[TILES_M][TILES_N][8] = {};

    DEVICE Core(int warp_m, int warp_n, unsigned lane_idx) : warp_m(warp_m), warp_n(warp_n), lane_idx(lane_idx) {}

    DEVICE void read(Fragment& f, const f16* smem_a, const f16* smem_b, int k) const {
        UNROLL for (int i = 0; i < TILES_M; ++i)
            wmma_load_a<TileA::K_MAJOR>(f.a[i], smem_a + TileA::offset(warp_m + 16 * i, k), TileA::STRIDE);
        UNROLL for (int j = 0; j < TILES_N; ++j)
            wmma_load_b<TileB::K_MAJOR>(f.b[j], smem_b + TileB::offset(warp_n + 16 * j, k), TileB::STRIDE);
    }

    DEVICE void multiply(const Fragment& f) {
        UNROLL for (int i = 0; i < TILES_M; ++i)
            UNROLL for (int j = 0; j < TILES_N; ++j)
                wmma_multiply<TileA::K_MAJOR, TileB::K_MAJOR>(sums[i][j], f.a[i], f.b[j]);
    }

    static constexpr int RUN = 4;

    // A fragment's layout is unspecified, so each passes through 1 KB of shared memory to reach a known one.
    template <class Emit>
    DEVICE void drain(Emit emit) const {
        float* staging = reinterpret_cast<float*>(dynamic_shared()) + threadIdx.x / 32 * 256;
        __syncthreads();  // every warp is done with the operands
        UNROLL for (int i = 0; i < TILES_M; ++i)
            UNROLL for (int j = 0; j < TILES_N; ++j) {
                wmma_store(staging, sums[i][j], 16);
                __syncwarp();
                UNROLL for (int half = 0; half < 2; ++half) {
                    const auto run = load<Vec<float, RUN>>(staging + half * 128 + lane_idx * RUN);
                    emit(warp_m + 16 * i + 8 * half + lane_idx / 4, warp_n + 16 * j + lane_idx % 4 * RUN, run.items);
                }
                __syncwarp();
            }
    }
};
