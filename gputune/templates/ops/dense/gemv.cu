// Dense for a few rows, where the time goes into reading the weight once.
// A team of TEAM threads walks the depth of FEATURES weight rows, for all M inputs at a time.
#include CORE_HEADER

constexpr int TEAM_LANES = smaller(TEAM, 32), TEAM_WARPS = TEAM / TEAM_LANES;
// A run of sums is finished together.
#if PROJECTION
constexpr int SUMS = M * FEATURES, RUN = PAIRED > 1 ? 2 : 1;
#else
constexpr int SUMS = M * FEATURES, RUN = GATED ? 2 : 1;
#endif
static_assert(K % X_VEC == 0, "a vector must not straddle two rows");
static_assert(THREADS % TEAM == 0 && FEATURES % RUN == 0, "teams must fill the block, and have whole runs");

// The VEC weights of one access.
#if QUANTIZED
using Piece = Codes<VEC>;
#else
struct Piece : Vec<scalar_t, VEC> {
    DEVICE void fetch(const scalar_t* w, index_t row, index_t k, bool active) {
        static_cast<Vec&>(*this) = load<Vec>(w + row * K + k, active);
    }
};
#endif

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
ENTRY()(const scalar_t* __restrict__ x, WEIGHT_PARAMS EPILOGUE_PARAMS SIZE_PARAMS) {
    const Finish finish{EPILOGUE};
    const int member = threadIdx.x % TEAM, team = threadIdx.x / TEAM;
    const index_t first_n = (index_t(blockIdx.x) * (THREADS / TEAM) + team) * FEATURES;

    // The runs that this member will finish.
    constexpr int OWN = ceil_div(SUMS / RUN, TEAM);
    const auto sum_of = [&](int own) { return (own * TEAM + member) * RUN; };
    const auto n_of = [&](int own) { return first_n + sum_of(own) % FEATURES; };
    const auto offset_of = [&](int own) { return sum_of(own) / FEATURES * N + n_of(own); };
    const auto exists = [&](int own) { return sum_of(own) < M_NOW * FEATURES && n_of(own) < N; };
    decltype(finish.read<RUN, true>(0, 0)) addends[OWN];
    UNROLL for (int own = 0; own < OWN; ++own)
        addends[own] = finish.read<RUN, true>(offset_of(own), smaller(n_of(own), N - RUN), exists(own));

#if NORMED
    x = normalised(x, gain, M_NOW);
#endif
    float sums[SUMS] = {};
    constexpr index_t ROUND = TEAM * VEC * DEPTH;
    _Pragma("unroll 1") for (index_t start = 0; start < K; start += ROUND) {
        const auto k = [&](int d) { return start + (d * TEAM + member) * VEC; };
        const auto inside = [&](int d, int at = 0) { return K % ROUND == 0 || k(d) + at < K; };

        // Issue every weight load before the first use. Rows past an edge repeat the last one.
#if PROJECTION
        InParts<Piece> weights[DEPTH][FEATURES];
#else
        Piece weights[DEPTH][FEATURES];
#endif
        UNROLL for (int d = 0; d < DEPTH; ++d)
            UNROLL for (int f = 0; f < FEATURES; ++f)
                weights[d][f].fetch(WEIGHTS, weight_row(smaller(first_n + f, N - 1)), k(d), inside(d));
        UNROLL for (int d = 0; d < DEPTH; ++d)
            UNROLL for (int at = 0; at < VEC; at += X_VEC)
                UNROLL for (int m = 0; m < M; ++m) {
                    const index_t row = smaller<index_t>(m, M_NOW - 1);
                    const auto inputs = load<Vec<scalar_t, X_VEC>>(x + row * K + k(d) + at, inside(d, at));
                    UNROLL for (int f = 0; f < FEATURES; ++f)
                        UNROLL for (int i = 0; i < X_VEC; ++i)
                            sums[m * FEATURES + f] += inputs.get(i) * weights[d][f].get(at + i);
                }
    }

    // Add up within each warp, then across the warps of a team.
    float* smem = reinterpret_cast<float*>(dynamic_shared()) + team * TEAM_WARPS * SUMS;
    UNROLL for (int i = 0; i < SUMS; ++i) {
        UNROLL for (int mask = TEAM_LANES / 2; mask; mask /= 2) sums[i] += __shfl_xor_sync(0xffffffffu, sums[i], mask);
        store(smem + member / 32 * SUMS + i, sums[i], member % TEAM_LANES == 0);
    }
    __syncthreads();

    UNROLL for (int own = 0; own < OWN; ++own) {
        float totals[RUN] = {};
        UNROLL for (int i = 0; i < RUN; ++i)
            UNROLL for (int warp = 0; warp < TEAM_WARPS; ++warp)
                totals[i] += load<float>(smem + warp * SUMS + sum_of(own) + i, exists(own));
        finish.write(offset_of(own), totals, addends[own], exists(own));
    }
}
