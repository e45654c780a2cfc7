// Where a warp stands in its block. The warps form SPLIT_WARPS slices, which each cover the whole block tile and take
// a share of every tile's depth.
#include "cores/common.cuh"

constexpr int WARPS_N = BLOCK_N / WARP_N, SLICE_THREADS = BLOCK_M / WARP_M * WARPS_N * 32;
constexpr int SLICE_K = BLOCK_K / SPLIT_WARPS;
static_assert(THREADS == SLICE_THREADS * SPLIT_WARPS, "the warp tiles must fill the block tile");

// A position in the block tile.
struct Spot {
    int m, n;
    bool exists = true;
};

struct Warp {
    unsigned lane = threadIdx.x % 32;
    int m = threadIdx.x % SLICE_THREADS / 32 / WARPS_N * WARP_M, n = threadIdx.x / 32 % WARPS_N * WARP_N;
    int k = SPLIT_WARPS > 1 ? threadIdx.x / SLICE_THREADS * SLICE_K : 0;
};

DEVICE bool in_first_slice() { return SPLIT_WARPS == 1 || threadIdx.x < SLICE_THREADS; }

// The largest power of two, up to 4, that divides `count`.
DEVICE constexpr int run_of(int count) { return smaller(count & -count, 4); }

// Two lanes, `mask` apart, each hold two pairs of sums. The `upper` lane gets both high pairs, and the other both low.
DEVICE void trade_pairs(float (&run)[4], const float* low, const float* high, bool upper, int mask) {
    UNROLL for (int i = 0; i < 2; ++i) {
        const float theirs = __shfl_xor_sync(0xffffffffu, upper ? low[i] : high[i], mask);
        run[i] = upper ? theirs : low[i];
        run[2 + i] = upper ? high[i] : theirs;
    }
}

// For a condition that all of a warp's lanes agree on. Unless ptxas can see that, each later shuffle gets a slow path.
DEVICE bool warp_agrees(bool condition) { return __shfl_sync(0xffffffffu, int(condition), 0); }
