// Attention in bfloat16 on float16 tensor cores. Each head's queries, keys and values are scaled as their extents allow.
// A row that the digits lost on the way could spoil is computed again in float32.
#include "cores/extents.cuh"

#define EXTENTS_PARAM , const unsigned* extents
#define EXTENTS extents

constexpr index_t SLOTS = HEADS + 2 * KEY_HEADS;  // the heads of q, k and v, for each of the batch

#if READS_LENGTH
extern "C" __global__ void __launch_bounds__(FLAT_THREADS)
ENTRY(_extents)(INPUT_PARAMS, const int* length, unsigned* extents SIZE_PARAMS) {
    const Tensors tensors = {INPUTS, nullptr, nullptr, QUERIES_NOW, KEYS_NOW, counted(length, KEYS_NOW)};
#else
extern "C" __global__ void __launch_bounds__(FLAT_THREADS) ENTRY(_extents)(INPUT_PARAMS, unsigned* extents SIZE_PARAMS) {
    const Tensors tensors = {INPUTS, nullptr, nullptr, QUERIES_NOW, KEYS_NOW};
#endif
    const index_t warp = index_t(blockIdx.x) * (FLAT_THREADS / 32) + threadIdx.x / 32;
    index_t batch = warp;
    const index_t chunk = pop_digit<CHUNKS>(batch), slot = pop_digit<SLOTS>(batch);
    if (batch >= BATCH_NOW) return;
    const bool of_queries = slot < HEADS;
    const scalar_t* first = of_queries ? tensors.query(batch, slot, 0)
        : (slot < HEADS + KEY_HEADS ? tensors.k : tensors.v) + tensors.key_offset(batch, (slot - HEADS) % KEY_HEADS);
    const index_t rows = of_queries ? tensors.queries : tensors.seen_by(tensors.queries - 1);
    Extent extent;
    extent.scan(chunk * 32 + threadIdx.x % 32, CHUNKS * 32, rows * (HEAD_SIZE / VEC), [&](index_t row, bool exists) {
        const index_t column = pop_digit<HEAD_SIZE / VEC>(row) * VEC;
        return load<Vec<scalar_t, VEC>>(first + row * (of_queries ? Q_STRIDE : KV_STRIDE) + column, exists);
    });
    extent.publish<32>(extents + warp);
}

// By a whole warp, one key at a time.
DEVICE void attend_plainly(const Tensors& tensors, index_t batch, index_t head, index_t row) {
    constexpr int OWN = ceil_div(HEAD_SIZE, 32);
    const int lane = threadIdx.x % 32;
    const auto element = [&](const scalar_t* line, int i) { return load_float(line + 32 * i + lane, 32 * i + lane < HEAD_SIZE); };
    float query[OWN], sums[OWN] = {}, highest = LOWEST, total = 0.0f;
    UNROLL for (int i = 0; i < OWN; ++i) query[i] = element(tensors.query(batch, head, row), i);
    _Pragma("unroll 2") for (index_t key = 0; key < tensors.seen_by(row); ++key) {
        const index_t offset = tensors.key_offset(batch, head / GROUP) + key * KV_STRIDE;
        float product = 0.0f;
        UNROLL for (int i = 0; i < OWN; ++i) product += query[i] * element(tensors.k + offset, i);
        UNROLL for (int mask = 1; mask < 32; mask *= 2) product += __shfl_xor_sync(0xffffffffu, product, mask);
        const float score = score_of(product, tensors.bias<1>(tensors.mask_row(batch, head, row), key).get(0));
        const float top = fmaxf(highest, score), fading = weight_of(highest, top), weight = weight_of(score, top);
        highest = top, total = total * fading + weight;
        UNROLL for (int i = 0; i < OWN; ++i) sums[i] = sums[i] * fading + weight * element(tensors.v + offset, i);
    }
    UNROLL for (int i = 0; i < OWN; ++i) tensors.write<1>(batch, head, row, 32 * i + lane, {sums[i]}, inverse_of(total));
}

struct Scaling {
    static constexpr float WEIGHT_POWER = 14;  // so that small weights keep their digits too
    int powers[3];
    float least;  // that a scaled output must reach
    bool has_values;
    unsigned doubtful = 0;  // a bit for each of the warp's rows

    // A scaled number is under 2^15, and off by 2^-25 at most. Scores must be right to 2^-12, and outputs to 2^-10.
    DEVICE Scaling(const unsigned* extents, index_t batch, index_t head) {
        const index_t slots[3] = {head, HEADS + head / GROUP, HEADS + KEY_HEADS + head / GROUP};
        bool exact[3], finite = true;
        UNROLL for (int i = 0; i < 3; ++i) {
            const Extent extent = Extent::of<CHUNKS>(extents, batch * SLOTS + slots[i]);
            powers[i] = extent.power(60), exact[i] = extent.is_exact(powers[i]), has_values = !extent.is_zero();
            finite &= powers[i] > -60;  // with room for the products of two
        }
        const bool is_safe = (exact[0] && exact[1]) || !(score_factor() * (8 * HEAD_SIZE) * fabsf(SCALE) > 1.0f);
        least = exact[2] ? 0.0f : 0x1p-15f;
        if (!is_safe || !finite) doubtful = ~0u;
    }

    DEVICE float factor(int tensor) const { return power_of_two(powers[tensor]); }
    DEVICE float score_factor() const { return power_of_two(smaller(-powers[0] - powers[1], 127)); }
    DEVICE float value_factor() const { return power_of_two(-powers[2]); }

    // Each weight is off by 2^-25 at most too, which the row's average output has to outweigh.
    DEVICE void judge(Core& core, int r, float inverse, index_t keys) {
        float size = 0.0f;
        bool is_sure = true;
        core.drain(r, [&](int column, const float (&run)[Core::SUM_RUN]) {
            UNROLL for (int i = 0; i < Core::SUM_RUN; ++i) {
                size += fabsf(run[i]);
                is_sure &= column + i >= HEAD_SIZE || !(fabsf(run[i]) * inverse < least);
            }
        });
        const bool is_drowned = across_row(size, [](float a, float b) { return a + b; }) < 0.5f * HEAD_SIZE * keys && has_values && inverse > 0.0f;
        if (!is_sure || is_drowned) doubtful |= 1u << core.row(r) % WARP_M;
    }

    DEVICE void make_anew(const Tensors& tensors, index_t batch, index_t head, index_t first_row) const {
        if (!__any_sync(0xffffffffu, doubtful)) return;
        __syncwarp();  // other lanes have written these rows
        _Pragma("unroll 1") for (int at = 0; at < WARP_M; ++at) {
            const index_t row = first_row + threadIdx.x / 32 * WARP_M + at;
            if (__any_sync(0xffffffffu, doubtful >> at & 1) && row < tensors.queries) attend_plainly(tensors, batch, head, row);
        }
    }
};
