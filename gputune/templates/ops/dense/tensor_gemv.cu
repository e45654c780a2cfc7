// Dense with up to 16 rows, on tensor cores. The weights go straight from global memory to a lane's registers, where
// quantized ones are widened two at a time.
// A warp takes TILES x 16 features. Each lane has one of 8 features or rows, and one of 4 neighbouring pieces of the depth.
// Any order of the depth will do, as long as both operands have the same. TEAM warps share out the depth.
#include CORE_HEADER

#if VOLTA
#include "cores/hardware_volta.cuh"

// Each quad pair has a piece, and sums of its own.
struct Tile {
    static constexpr int SUMS = 16, SHARING_LANES = 4 | 8;
    static DEVICE int line() { return threadIdx.x % 4 + threadIdx.x % 32 / 16 * 4; }
    static DEVICE int piece() { return threadIdx.x / 4 % 4; }
    static DEVICE int feature(int i) { return i / 8 * 8 + (line() & 5) + (i & 2); }
    static DEVICE int row(int i) { return (line() & 2) + (i & 5); }

    float sums[2][8] = {};
    DEVICE float& sum(int i) { return sums[i / 8][i % 8]; }
    DEVICE void multiply(const unsigned (&w)[2][2], const unsigned* x) {
        UNROLL for (int half = 0; half < 2; ++half) mma_8x8x4<true, true>(sums[half], w[half], x);
    }
};
#else
#include "cores/hardware_chained.cuh"

struct Tile {
    static constexpr int SUMS = 4, SHARING_LANES = 0;
    static DEVICE int line() { return threadIdx.x % 32 / 4; }
    static DEVICE int piece() { return threadIdx.x % 4; }
    static DEVICE int feature(int i) { return i / 2 * 8 + line(); }
    static DEVICE int row(int i) { return 2 * piece() + i % 2; }

    float sums[4] = {};
    DEVICE float& sum(int i) { return sums[i]; }
    DEVICE void multiply(const unsigned (&w)[2][2], const unsigned* x) {
        UNROLL for (int word = 0; word < 2; ++word) mma_16x8x8(sums, w[0][word], w[1][word], x[word]);
    }
};
#endif

#if QUANTIZED
#else
constexpr int WEIGHT_BITS = 16;
template <int COUNT>
struct Codes : Vec<scalar_t, COUNT> {
    DEVICE void fetch(const scalar_t* w, index_t row, index_t k, bool active) {
        static_cast<Vec<scalar_t, COUNT>&>(*this) = load<Vec<scalar_t, COUNT>>(w + row * K + k, active);
    }
};
#endif

#if PROJECTION
constexpr int VEC = 128 / WEIGHT_BITS, ROW_TILES = ceil_div(M, 8), RUN = PAIRED > 1 ? 2 : 1;
#else
constexpr int VEC = 128 / WEIGHT_BITS, ROW_TILES = ceil_div(M, 8), RUN = GATED ? 2 : 1;
#endif
constexpr int FEATURES = THREADS / 32 / TEAM * TILES * 16;  // of a block
constexpr int PITCH = FEATURES + 2;
static_assert(K % 8 == 0, "the inputs are loaded 8 at a time");

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
ENTRY()(const scalar_t* __restrict__ x, WEIGHT_PARAMS EPILOGUE_PARAMS SIZE_PARAMS) {
    const int member = threadIdx.x / 32 % TEAM, first_feature = threadIdx.x / 32 / TEAM * (TILES * 16);
    const index_t first_n = index_t(blockIdx.x) * FEATURES;

#if NORMED
    x = normalised(x, gain, M_NOW);
#endif
    Tile tiles[TILES][ROW_TILES];
    constexpr index_t ROUND = TEAM * 4 * VEC;
    _Pragma("unroll 1") for (index_t start = 0; start < K; start += ROUND) {
        const index_t k = start + (member * 4 + Tile::piece()) * VEC;
        // Issue every load before the first use. Features and rows past an edge repeat the last one.
#if PROJECTION
        InParts<Codes<VEC>> codes[2 * TILES];
#else
        Codes<VEC> codes[2 * TILES];
#endif
        Vec<scalar_t, 8> inputs[ROW_TILES][VEC / 8];
        UNROLL for (int f = 0; f < 2 * TILES; ++f) {
            const index_t n = first_n + first_feature + 8 * f + Tile::line();
            codes[f].fetch(WEIGHTS, weight_row(N % FEATURES ? smaller(n, N - 1) : n), k, K % ROUND == 0 || k < K);
        }
        UNROLL for (int r = 0; r < ROW_TILES; ++r)
            UNROLL for (int at = 0; at < VEC; at += 8) {
                const index_t row = smaller<index_t>(8 * r + Tile::line(), M_NOW - 1);
                inputs[r][at / 8] = load<Vec<scalar_t, 8>>(x + row * K + k + at, K % ROUND == 0 || k + at < K);
            }
        UNROLL for (int at = 0; at < VEC; at += 4)
            UNROLL for (int t = 0; t < TILES; ++t) {
                unsigned weights[2][2];
                UNROLL for (int i = 0; i < 4; ++i) {
                    const auto& own = codes[2 * t + i / 2];
#if QUANTIZED
                    weights[i / 2][i % 2] = own.halves(at + i % 2 * 2, own.scales[at / own.SHARING]);
#else
                    weights[i / 2][i % 2] = own.pairs[at / 2 + i % 2];
#endif
                }
                UNROLL for (int r = 0; r < ROW_TILES; ++r) tiles[t][r].multiply(weights, inputs[r][at / 8].pairs + at % 8 / 2);
            }
    }

    // Add up within each warp, then across the warps of a team.
    float* smem = reinterpret_cast<float*>(dynamic_shared());
    UNROLL for (int t = 0; t < TILES; ++t)
        UNROLL for (int r = 0; r < ROW_TILES; ++r)
            UNROLL for (int i = 0; i < Tile::SUMS; ++i) {
                if (Tile::SHARING_LANES && 8 * r + (i & 5) >= M) continue;
                float sum = tiles[t][r].sum(i);
                UNROLL for (int bit = 1; bit < 32; bit *= 2)
                    if (Tile::SHARING_LANES & bit) sum += __shfl_xor_sync(0xffffffffu, sum, bit);
                const int row = 8 * r + Tile::row(i), feature = first_feature + 16 * t + Tile::feature(i);
                store(smem + (member * M + row) * PITCH + feature, sum, row < M && !(threadIdx.x & Tile::SHARING_LANES));
            }
    __syncthreads();  // the warps' sums are stored

    const Finish finish{EPILOGUE};
    UNROLL for (int first = 0; first < M * FEATURES; first += THREADS * RUN) {
        const int own = first + threadIdx.x * RUN, row = own / FEATURES;
        const index_t n = first_n + own % FEATURES;
        const bool exists = row < M_NOW && n < N;
        const auto addends = finish.read<RUN, true>(row * N + n, smaller(n, N - RUN), exists);
        float totals[RUN] = {};
        UNROLL for (int other = 0; other < TEAM; ++other)
            UNROLL for (int i = 0; i < RUN; ++i)
                totals[i] += load<float>(smem + (other * M + row) * PITCH + own % FEATURES + i, exists);
        finish.write(row * N + n, totals, addends, exists);
    }
}
