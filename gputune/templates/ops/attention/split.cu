// Attention for few queries, which is bound by reading the keys and values. A block takes ROWS of the queries that
// share a key head, and one of SPLITS shares of the keys; a team of lanes takes DEPTH keys at a time, straight from
// global memory. The softmaxes of teams, warps and blocks are merged in a fixed order, so calls give the same bits.
#include "cores/hardware_blocks.cuh"
#include "ops/attention/common.cuh"

constexpr int WARPS = THREADS / 32, TEAMS = THREADS / TEAM, OWN = PARTS * VEC;
// A row's share is its sums, then its highest score and its total weight. One thread merges a run of the sums.
constexpr int RUN = smaller(VEC, 4), RUNS = HEAD_SIZE / RUN, FIGURES = SHARE_LINE - 4;
static_assert(TEAM * OWN >= HEAD_SIZE && FIGURES >= HEAD_SIZE && FIGURES % 4 == 0, "a team and a share cover a head");

using Piece = Vec<scalar_t, VEC>;
using Run = Vec<float, RUN>;
using Figures = Vec<float, 2>;

DEVICE int column_of(int own) { return (own / VEC * TEAM + threadIdx.x % TEAM) * VEC + own % VEC; }
DEVICE bool in_head(int own) { return TEAM * OWN == HEAD_SIZE || column_of(own) < HEAD_SIZE; }

template <int FIRST_BIT, int END_BIT>
DEVICE float add_lanes(float value) {
    UNROLL for (int bit = FIRST_BIT; bit < END_BIT; bit *= 2) value += __shfl_xor_sync(0xffffffffu, value, bit);
    return value;
}

// The rows of a key head are its queries, each for every head of the group.
struct Place {
    index_t batch, key_head, first_row;

    DEVICE Place(index_t queries) : batch(blockIdx.x) {
        first_row = pop_digit(batch, ceil_div(queries * GROUP, ROWS)) * ROWS;
        key_head = pop_digit<KEY_HEADS>(batch);
    }
    DEVICE index_t head(int r) const { return key_head * GROUP + uindex_t(first_row + r) % GROUP; }
    DEVICE index_t query(int r) const { return uindex_t(first_row + r) / GROUP; }
};

struct Team {
    const Tensors& tensors;
    const Place& place;
    float queries[ROWS][OWN], sums[ROWS][OWN] = {}, highest[ROWS], total[ROWS] = {};

    DEVICE Team(const Tensors& tensors, const Place& place) : tensors(tensors), place(place) {
        UNROLL for (int r = 0; r < ROWS; ++r) {
            const scalar_t* row = tensors.query(place.batch, place.head(r), place.query(r));
            UNROLL for (int at = 0; at < OWN; at += VEC) {
                const auto piece = load<Piece>(row + column_of(at), place.query(r) < tensors.queries && in_head(at));
                UNROLL for (int i = 0; i < VEC; ++i) queries[r][at + i] = piece.get(i);
            }
            highest[r] = LOWEST;
        }
    }

    // The keys `first`, `first` + TEAMS and so on, as far as they are before `end`.
    DEVICE void step(index_t first, index_t end) {
        const index_t offset = tensors.key_offset(place.batch, place.key_head) + first * KV_STRIDE;
        Piece keys[DEPTH][PARTS], values[DEPTH][PARTS];
        const auto read = [&](Piece (&pieces)[DEPTH][PARTS], const scalar_t* from) {
            UNROLL for (int n = 0; n < DEPTH; ++n)
                UNROLL for (int at = 0; at < OWN; at += VEC)
                    pieces[n][at / VEC] = load<Piece>(from + n * TEAMS * KV_STRIDE + column_of(at),
                                                      first + n * TEAMS < end && in_head(at));
        };
        read(keys, tensors.k + offset);
        read(values, tensors.v + offset);

        float weights[ROWS][DEPTH];
        UNROLL for (int n = 0; n < DEPTH; ++n)
            UNROLL for (int r = 0; r < ROWS; ++r) {
                const index_t key = first + n * TEAMS;
                const mask_t* row = tensors.mask_row(place.batch, place.head(r), place.query(r));
                const float bias = tensors.bias<1>(row, key).get(0);
                float product = 0.0f;
                UNROLL for (int i = 0; i < OWN; ++i) product += queries[r][i] * keys[n][i / VEC].get(i % VEC);
                const float score = score_of(add_lanes<1, TEAM>(product), bias);
                weights[r][n] = key < smaller(end, tensors.seen_by(place.query(r))) ? score : hidden();
            }
        UNROLL for (int r = 0; r < ROWS; ++r) {
            float top = highest[r];
            UNROLL for (int n = 0; n < DEPTH; ++n) top = fmaxf(top, weights[r][n]);
            raise(r, top);
            UNROLL for (int n = 0; n < DEPTH; ++n) total[r] += weights[r][n] = weight_of(weights[r][n], top);
        }
        UNROLL for (int n = 0; n < DEPTH; ++n)
            UNROLL for (int i = 0; i < OWN; ++i)
                UNROLL for (int r = 0; r < ROWS; ++r) sums[r][i] += weights[r][n] * values[n][i / VEC].get(i % VEC);
    }

    DEVICE void raise(int r, float top) {
        const float fading = weight_of(highest[r], top);
        highest[r] = top;
        total[r] *= fading;
        UNROLL for (int i = 0; i < OWN; ++i) sums[r][i] *= fading;
    }

    // Merges a warp's teams, of which the first stores the share.
    DEVICE void store_shares(float* shares) {
        UNROLL for (int r = 0; r < ROWS; ++r) {
            float top = highest[r];
            UNROLL for (int bit = TEAM; bit < 32; bit *= 2) top = fmaxf(top, __shfl_xor_sync(0xffffffffu, top, bit));
            raise(r, top);
            UNROLL for (int at = 0; at < OWN; at += RUN) {
                Run run;
                UNROLL for (int i = 0; i < RUN; ++i) run.set(i, add_lanes<TEAM, 32>(sums[r][at + i]));
                store(shares + r * SHARE_LINE + column_of(at), run, threadIdx.x % 32 < TEAM && in_head(at));
            }
            const Figures figures = {{top, add_lanes<TEAM, 32>(total[r])}};
            store(shares + r * SHARE_LINE + FIGURES, figures, threadIdx.x % 32 == 0);
        }
    }
};

struct Merged {
    Run sums = {};
    float highest = LOWEST, total = 0.0f;

    DEVICE void add(const Run& run, const Figures& figures) {
        const float top = fmaxf(highest, figures.get(0));
        const float ours = weight_of(highest, top), theirs = weight_of(figures.get(0), top);
        highest = top;
        total = total * ours + figures.get(1) * theirs;
        UNROLL for (int i = 0; i < RUN; ++i) sums.set(i, sums.get(i) * ours + run.get(i) * theirs);
    }
};

template <class Visit>
DEVICE void for_own_runs(Visit visit) {
    for (int item = threadIdx.x; item < ROWS * RUNS; item += THREADS) visit(item / RUNS, item % RUNS * RUN);
}

#if SPLITS_KEYS
#define SPLIT_PARAMS , float* partials, unsigned* arrivals

// Scratch may hold anything at first. The kernel leaves the counters at zero.
extern "C" __global__ void __launch_bounds__(FLAT_THREADS) ENTRY(_clear)(unsigned* arrivals) {
    const index_t index = global_thread_idx<FLAT_THREADS>();
    store(arrivals + index, 0u, index < TILES);
}

DEVICE bool arrives_last(unsigned* arrivals) {
    device_fence();   // the share, before the arrival
    __syncthreads();  // the whole share is out, and the warps' shares are done with
    if (threadIdx.x == 0) {
        const bool last = arrive(arrivals + blockIdx.x, SPLITS);
        device_fence();  // the arrival, before reading the others' shares
        store(dynamic_shared(), int(last));
    }
    __syncthreads();  // the verdict is in
    return load<int>(dynamic_shared());
}
#else
#define SPLIT_PARAMS
#endif

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) ENTRY()(TENSOR_PARAMS SPLIT_PARAMS SIZE_PARAMS) {
    const Tensors tensors = TENSORS;
    const Place place(tensors.queries);
    const index_t seen = tensors.seen_by(smaller(place.query(ROWS - 1), tensors.queries - 1));
    const index_t share = ceil_div(seen, SPLITS * TEAMS) * TEAMS, begin = blockIdx.y * share;
    const index_t end = smaller(begin + share, seen);

    Team team(tensors, place);
    _Pragma("unroll 1") for (index_t first = begin; first < end; first += TEAMS * DEPTH)
        team.step(first + threadIdx.x / TEAM, end);
    float* shares = reinterpret_cast<float*>(dynamic_shared());
    team.store_shares(shares + threadIdx.x / 32 * ROWS * SHARE_LINE);
    __syncthreads();  // the warps' shares are stored

    const auto merge_warps = [&](int r, int column) {
        Merged merged;
        UNROLL for (int warp = 0; warp < WARPS; ++warp) {
            const float* line = shares + (warp * ROWS + r) * SHARE_LINE;
            merged.add(load<Run>(line + column), load<Figures>(line + FIGURES));
        }
        return merged;
    };
    const auto write = [&](int r, int column, const Merged& merged) {
        tensors.write(place.batch, place.head(r), place.query(r), column, merged.sums.items, inverse_of(merged.total));
    };
#if SPLITS_KEYS
    partials += index_t(blockIdx.x) * (SPLITS * ROWS * SHARE_LINE);
    for_own_runs([&](int r, int column) {
        const Merged merged = merge_warps(r, column);
        float* line = partials + (blockIdx.y * ROWS + r) * SHARE_LINE;
        store_for_others(line + column, merged.sums);
        if (column == 0) store_for_others(line + FIGURES, Figures{{merged.highest, merged.total}});
    });
    if (!arrives_last(arrivals)) return;
    // Its own share is read back too, or the order would depend on which block came last.
    for_own_runs([&](int r, int column) {
        Merged merged;
        _Pragma("unroll 8") for (int split = 0; split < SPLITS; ++split) {
            const float* line = partials + (split * ROWS + r) * SHARE_LINE;
            merged.add(load_from_others<Run>(line + column), load_from_others<Figures>(line + FIGURES));
        }
        write(r, column, merged);
    });
#else
    for_own_runs([&](int r, int column) { write(r, column, merge_warps(r, column)); });
#endif
}
