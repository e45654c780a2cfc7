// A block takes BLOCK_M queries of one head through all the keys that they see, BLOCK_N at a time, with a running
// softmax. The variant defines the Core, which is a warp's share of the two products:
//   ROWS, row(r)                 a lane's queries, within the block; ROW_LANES has the bits in which their lanes differ
//   SCORES, score(r, i)          its scores for each, at the keys own_key + key(i), which come in runs of KEY_RUN
//   SUMS, sum(r, i), drain       its sums of values for each, which leave in runs of SUM_RUN

template <class Combine>
DEVICE float across_row(float value, Combine combine) {
    UNROLL for (int bit = 1; bit < 32; bit *= 2)
        if (Core::ROW_LANES & bit) value = combine(value, __shfl_xor_sync(0xffffffffu, value, bit));
    return value;
}

#if SCALED
#include "ops/attention/scaled.cuh"
#else
#define EXTENTS_PARAM
#define EXTENTS nullptr
struct Scaling {
    static constexpr float WEIGHT_POWER = -0.0f;
    DEVICE Scaling(const unsigned*, index_t, index_t) {}
    DEVICE float factor(int) const { return 1.0f; }
};
#endif

struct Softmax {
    float highest[Core::ROWS], total[Core::ROWS];  // the total is this lane's share

    DEVICE Softmax() {
        UNROLL for (int r = 0; r < Core::ROWS; ++r) highest[r] = LOWEST, total[r] = 0.0f;
    }

    // Scores become weights, and what was summed before is brought to their scale.
    DEVICE void step(Core& core) {
        UNROLL for (int r = 0; r < Core::ROWS; ++r) {
            float top = highest[r];
            UNROLL for (int i = 0; i < Core::SCORES; ++i) top = fmaxf(top, core.score(r, i));
            top = across_row(top, [](float a, float b) { return fmaxf(a, b); });
            const float fading = weight_of(highest[r], top);
            highest[r] = top;
            total[r] *= fading;
            UNROLL for (int i = 0; i < Core::SUMS; ++i) core.sum(r, i) *= fading;
            UNROLL for (int i = 0; i < Core::SCORES; ++i)
                total[r] += core.score(r, i) = weight_of(core.score(r, i), top, Scaling::WEIGHT_POWER);
        }
    }
};

struct Place {
    index_t batch, head, row;
};

DEVICE Place place_of_block(index_t queries) {
    const index_t tiles = ceil_div(queries, BLOCK_M);
    index_t index = blockIdx.x;
    if (SPREAD_GRID) index += index_t(gridDim.x) * (blockIdx.y + index_t(gridDim.y) * blockIdx.z);
    // Causal blocks differ in length, and the longest start first. Otherwise neighbours share their keys.
    index_t head, tile;
    if (CAUSAL) head = pop_digit<HEADS>(index), tile = tiles - 1 - pop_digit(index, tiles);
    else tile = pop_digit(index, tiles), head = pop_digit<HEADS>(index);
    return {index, head, tile * BLOCK_M};
}

DEVICE void apply_masks(Core& core, const Tensors& tensors, const Place& place, index_t first) {
    const index_t own = first + core.own_key;
    UNROLL for (int r = 0; r < Core::ROWS; ++r) {
        const mask_t* row = tensors.mask_row(place.batch, place.head, place.row + core.row(r));
        UNROLL for (int at = 0; at < Core::SCORES; at += Core::KEY_RUN) {
            const auto bias = tensors.bias<Core::KEY_RUN>(row, own + Core::key(at));
            UNROLL for (int i = 0; i < Core::KEY_RUN; ++i)
                core.score(r, at + i) = score_of(core.score(r, at + i), bias.get(i));
        }
    }
#if READS_LENGTH
#else
    if (!CAUSAL && !KEYS_VARIES && KEYS % BLOCK_N == 0) return;
#endif
    if (first + BLOCK_N <= tensors.seen_by(place.row)) return;
    UNROLL for (int r = 0; r < Core::ROWS; ++r) {
        const int seen = int(smaller<index_t>(tensors.seen_by(place.row + core.row(r)) - own, BLOCK_N));
        UNROLL for (int i = 0; i < Core::SCORES; ++i)
            if (Core::key(i) >= seen) core.score(r, i) = hidden();
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) ENTRY()(TENSOR_PARAMS EXTENTS_PARAM SIZE_PARAMS) {
    const Tensors tensors = TENSORS;
    const Place place = place_of_block(tensors.queries);
    const index_t end = tensors.seen_by(smaller(place.row + BLOCK_M, tensors.queries) - 1);
    const index_t offset = tensors.key_offset(place.batch, place.head / GROUP);

    Scaling scaling(EXTENTS, place.batch, place.head);
    Loader<BLOCK_M, Q_STRIDE> queries(tensors.query(place.batch, place.head, place.row), query_tile(), scaling.factor(0));
    Loader<BLOCK_N, KV_STRIDE> keys(tensors.k + offset, key_tile(), scaling.factor(1));
    Loader<BLOCK_N, KV_STRIDE> values(tensors.v + offset, value_tile(), scaling.factor(2));
    queries.fetch(tensors.queries - place.row);
    keys.fetch(end);
    queries.land();
    keys.land();
    values.fetch_at_barrier(end);  // the queries and the first keys are in

    Core core;
    Softmax softmax;
    _Pragma("unroll 1") for (index_t first = 0; first < end; first += BLOCK_N) {
        core.multiply_keys();
#if SCALED
        UNROLL for (int r = 0; r < Core::ROWS; ++r)
            UNROLL for (int i = 0; i < Core::SCORES; ++i) core.score(r, i) *= scaling.score_factor();
#endif
        apply_masks(core, tensors, place, first);
        values.land();
        keys.fetch_at_barrier(end - first - BLOCK_N);  // the values are in, and the keys are done with
        softmax.step(core);
        core.multiply_values();
        keys.land();
        values.fetch_at_barrier(end - first - BLOCK_N);  // the next keys are in, and the values are done with
    }
    if constexpr (ASYNC) wait_copies<0>();  // no copy outlives the block

    UNROLL for (int r = 0; r < Core::ROWS; ++r) {
        float factor = inverse_of(across_row(softmax.total[r], [](float a, float b) { return a + b; }));
#if SCALED
        scaling.judge(core, r, factor, end);
        factor *= scaling.value_factor();
#endif
        core.drain(r, [&](int column, const float (&run)[Core::SUM_RUN]) {
            tensors.write(place.batch, place.head, place.row + core.row(r), column, run, factor);
        });
    }
#if SCALED
    scaling.make_anew(tensors, place.batch, place.head, place.row);
#endif
}
