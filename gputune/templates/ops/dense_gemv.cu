// Dense for a few rows, where the time goes into reading the weight once.
// A team of TEAM threads walks the depth of FEATURES weight rows, for all M inputs at a time.
#include "cores/epilogue.cuh"

constexpr int TEAM_LANES = smaller(TEAM, 32), TEAM_WARPS = TEAM / TEAM_LANES;
constexpr int SUMS = M * FEATURES;
static_assert(K % VEC == 0, "a vector must not straddle two rows");
static_assert(THREADS % TEAM == 0, "teams must fill the block");

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
ENTRY()(const scalar_t* __restrict__ x, const scalar_t* __restrict__ w, EPILOGUE_PARAMS) {
    using Vector = Vec<scalar_t, VEC>;
    const int member = threadIdx.x % TEAM, team = threadIdx.x / TEAM;
    const index_t first_n = (index_t(blockIdx.x) * (THREADS / TEAM) + team) * FEATURES;

    // The sums that this member will finish.
    constexpr int OWN = ceil_div(SUMS, TEAM);
    const auto sum_of = [&](int own) { return own * TEAM + member; };
    const auto n_of = [&](int own) { return first_n + sum_of(own) % FEATURES; };
    const auto offset_of = [&](int own) { return sum_of(own) / FEATURES * N + n_of(own); };
    const auto exists = [&](int own) { return sum_of(own) < SUMS && n_of(own) < N; };
    Addends<1, true> addends[OWN];
    UNROLL for (int own = 0; own < OWN; ++own)
        addends[own] = EPILOGUE.read<1, true>(offset_of(own), smaller(n_of(own), N - 1), exists(own));

    float sums[SUMS] = {};
    constexpr index_t ROUND = TEAM * VEC * DEPTH;
    _Pragma("unroll 1") for (index_t start = 0; start < K; start += ROUND) {
        const auto k = [&](int d) { return start + (d * TEAM + member) * VEC; };
        const auto inside = [&](int d) { return K % ROUND == 0 || k(d) < K; };

        // Issue every weight load before the first use. Rows past the edge repeat the last one.
        Vector weights[DEPTH][FEATURES];
        UNROLL for (int d = 0; d < DEPTH; ++d)
            UNROLL for (int f = 0; f < FEATURES; ++f)
                weights[d][f] = load<Vector>(w + smaller(first_n + f, N - 1) * K + k(d), inside(d));
        UNROLL for (int d = 0; d < DEPTH; ++d)
            UNROLL for (int m = 0; m < M; ++m) {
                const auto inputs = load<Vector>(x + m * K + k(d), inside(d));
                UNROLL for (int f = 0; f < FEATURES; ++f)
                    UNROLL for (int i = 0; i < VEC; ++i) sums[m * FEATURES + f] += inputs.get(i) * weights[d][f].get(i);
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
        float total = 0.0f;
        UNROLL for (int warp = 0; warp < TEAM_WARPS; ++warp)
            total += load<float>(smem + warp * SUMS + sum_of(own), exists(own));
        EPILOGUE.write(offset_of(own), &total, addends[own], exists(own));
    }
}
