// What all of attention's kernels share: where a head's rows lie, what a score is, and the steps of a running softmax.
#include "cores/common.cuh"

#ifdef FLOAT32_MASK
using mask_t = float;
#elif ADDED_MASK
using mask_t = scalar_t;
#else
using mask_t = unsigned char;
#endif

// They are not __restrict__, which would let ptxas move a prefetch past a barrier, down to where it is needed.
#if JOINED
#define INPUT_PARAMS const scalar_t* qkv
#define INPUTS qkv, qkv + HEADS * HEAD_SIZE, qkv + (HEADS + KEY_HEADS) * HEAD_SIZE
#else
#define INPUT_PARAMS const scalar_t* q, const scalar_t* k, const scalar_t* v
#define INPUTS q, k, v
#endif

#if READS_LENGTH
#define TENSOR_PARAMS INPUT_PARAMS, const mask_t* __restrict__ mask, const int* __restrict__ length, scalar_t* __restrict__ y
#define TENSORS {INPUTS, mask, y, QUERIES_NOW, KEYS_NOW, counted(length, KEYS_NOW)}
DEVICE index_t counted(const int* length, index_t keys) {
    const int count = load<int>(length);
    return count < 0 ? 0 : smaller<index_t>(count, keys);
}
#else
#if MASKED
#define TENSOR_PARAMS INPUT_PARAMS, const mask_t* __restrict__ mask, scalar_t* __restrict__ y
#define TENSORS {INPUTS, mask, y, QUERIES_NOW, KEYS_NOW}
#else
#define TENSOR_PARAMS INPUT_PARAMS, scalar_t* __restrict__ y
#define TENSORS {INPUTS, nullptr, y, QUERIES_NOW, KEYS_NOW}
#endif
#endif

constexpr index_t GROUP = HEADS / KEY_HEADS;

// From one position to the next.
constexpr index_t Q_STRIDE = HEAD_SIZE * (JOINED ? HEADS + 2 * KEY_HEADS : BY_ROWS ? HEADS : 1);
constexpr index_t KV_STRIDE = JOINED ? Q_STRIDE : HEAD_SIZE * (BY_ROWS ? KEY_HEADS : 1);
constexpr index_t Y_STRIDE = HEAD_SIZE * (MERGED ? HEADS : 1);

// A running maximum starts at the lowest finite number, so that no difference from it is a NaN.
constexpr float LOWEST = -3.4028234663852886e38f;
DEVICE float hidden() { return __int_as_float(0xff800000); }

// A plain, positive scale keeps the scores' order, so it joins the multiplication that the exponent needs.
constexpr bool SCALES_LATE = !ADDED_MASK && SCALE > 1e-30f && SCALE < 1e30f;
constexpr float TO_BASE_2 = float(1.4426950408889634 * (SCALES_LATE ? SCALE : 1.0f));

// The difference comes first: a score that a mask has taken near LOWEST would overflow when multiplied.
DEVICE float weight_of(float score, float highest, float power = -0.0f) { return exp2f((score - highest) * TO_BASE_2 + power); }

DEVICE float score_of(float product, float bias) {
    if (!SCALES_LATE) product *= SCALE;
    return MASKED ? product + bias : product;
}

// A row with nothing to attend to gives zeros.
DEVICE float inverse_of(float total) { return total == 0.0f ? 0.0f : 1.0f / total; }

template <int N>
struct alignas(N) Flags {
    unsigned char items[N];
    DEVICE float get(int i) const { return items[i] ? 0.0f : hidden(); }
};

struct Tensors {
    const scalar_t *q, *k, *v;
    const mask_t* mask;
    scalar_t* y;
    index_t queries, keys;
#if READS_LENGTH
    index_t length;
#endif

    template <bool ROWS, index_t COUNT, index_t STRIDE>
    static DEVICE index_t start(index_t batch, index_t head, index_t length) {
        return ROWS ? batch * length * STRIDE + head * HEAD_SIZE : (batch * COUNT + head) * length * HEAD_SIZE;
    }

    DEVICE const scalar_t* query(index_t batch, index_t head, index_t row) const {
        return q + start<BY_ROWS, HEADS, Q_STRIDE>(batch, head, queries) + row * Q_STRIDE;
    }

    // Of a key head's first row, in both k and v.
    DEVICE index_t key_offset(index_t batch, index_t key_head) const {
        return start<BY_ROWS, KEY_HEADS, KV_STRIDE>(batch, key_head, keys);
    }

    // How many keys, from the first on, a query may see.
#if READS_LENGTH
    DEVICE index_t seen_by(index_t row) const { return CAUSAL ? smaller(length, row + 1) : length; }
#else
    DEVICE index_t seen_by(index_t row) const { return CAUSAL ? smaller(keys, row + 1) : keys; }
#endif

    // Rows past the end get the last one's.
    DEVICE const mask_t* mask_row(index_t batch, index_t head, index_t row) const {
        index_t at = MASK_BATCH ? batch : 0;
        if (MASK_HEADS) at = at * HEADS + head;
        if (MASK_QUERIES) at = at * queries + smaller(row, queries - 1);
        return mask + (MASK_KEYS ? at * keys : at);
    }

    // What the mask adds to the scores of N keys. Past the last key it may be anything.
    template <int N>
    DEVICE Vec<float, N> bias(const mask_t* row, index_t key) const {
        Vec<float, N> values = {};
        if constexpr (MASKED) {
            constexpr int WIDTH = smaller(N, MASK_VEC);
#ifdef FLOAT32_MASK
            using Piece = Vec<float, WIDTH>;
#elif ADDED_MASK
            using Piece = Vec<scalar_t, WIDTH>;
#else
            using Piece = Flags<WIDTH>;
#endif
            UNROLL for (int at = 0; at < N; at += WIDTH) {
                const auto piece = MASK_KEYS ? load<Piece>(row + key + at, key + at < keys) : load<Piece>(row);
                UNROLL for (int i = 0; i < WIDTH; ++i) values.set(at + i, piece.get(i));
            }
        }
        return values;
    }

    template <int N>
    DEVICE void write(index_t batch, index_t head, index_t row, int column, const float (&sums)[N],
                      float factor) const {
        constexpr int WIDTH = smaller(N, VEC);
        scalar_t* to = y + start<MERGED, HEADS, Y_STRIDE>(batch, head, queries) + row * Y_STRIDE + column;
        UNROLL for (int at = 0; at < N; at += WIDTH) {
            Vec<scalar_t, WIDTH> piece = {};
            UNROLL for (int i = 0; i < WIDTH; ++i) piece.set(i, sums[at + i] * factor);
            store(to + at, piece, row < queries && column + at < HEAD_SIZE);
        }
    }
};

// As pop_digit, in a base that may be known only at launch.
DEVICE index_t pop_digit(index_t& index, index_t radix) {
    const index_t digit = uindex_t(index) % uindex_t(radix);
    index = uindex_t(index) / uindex_t(radix);
    return digit;
}
