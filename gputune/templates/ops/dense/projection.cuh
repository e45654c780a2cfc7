// What a Projection adds to the kernels for few rows: weights in up to three tensors, an RMS norm before the product,
// and after it the rotary embedding and the write to the cache.
#include "cores/epilogue.cuh"

template <class T>
DEVICE T* either(bool is_first, T* first, T* second) { return is_first ? first : second; }

#if QUANTIZED
#include "cores/quantized.cuh"
// Pointer by pointer, or the compiler forgets that they are to global memory.
DEVICE PackedWeights either(bool is_first, PackedWeights first, PackedWeights second) {
    return {either(is_first, first.codes, second.codes), either(is_first, first.scales, second.scales)};
}
#define WEIGHT_OF(part) const unsigned char* __restrict__ w##part, const scalar_t* __restrict__ scales##part,
#define SOURCE_OF(part) PackedWeights{w##part, scales##part}
#else
#define WEIGHT_OF(part) const scalar_t* __restrict__ w##part,
#define SOURCE_OF(part) w##part
#endif
#if HAS_BIAS
#define PARAMS_OF(part) WEIGHT_OF(part) const scalar_t* __restrict__ bias##part,
#define BIASES EACH_PART(bias0, bias1, bias2)
#else
#define PARAMS_OF(part) WEIGHT_OF(part)
#define BIASES {}
#endif
#define WEIGHTS EACH_PART(SOURCE_OF(0), SOURCE_OF(1), SOURCE_OF(2))

// Pointers to the parts, which count as one tensor of their rows in turn.
template <class Pointer>
struct Parts {
    Pointer first, second, third;

    // Gives the part that has a row, and makes the row count within it.
    DEVICE Pointer of(index_t& row) const {
        const bool is_third = THIRD < N && row >= THIRD, is_later = SECOND < N && row >= SECOND;
        row -= is_third ? THIRD : is_later ? SECOND : 0;
        return either(is_third, third, either(is_later, second, first));
    }
};

template <class Pointer>
DEVICE Parts<Pointer> parts_of(Pointer first, Pointer second = {}, Pointer third = {}) { return {first, second, third}; }

// A piece of the weights, from whichever part has its row.
template <class Piece>
struct InParts : Piece {
    template <class Pointer>
    DEVICE void fetch(const Parts<Pointer>& parts, index_t row, index_t k, bool active) {
        const Pointer part = parts.of(row);
        Piece::fetch(part, row, k, active);
    }
};

// Neighbouring sums make a pair: a gate and its value, or the two elements of a head that turn together.
constexpr index_t PAIRED = GATED ? N : ROTATES ? HEAD_SIZE : 1;
DEVICE index_t weight_row(index_t n) {
    const index_t own = pop_digit<PAIRED>(n);
    return n * PAIRED + own % 2 * (PAIRED / 2) + own / 2;
}

#if NORMED
#define GAIN_PARAM const scalar_t* __restrict__ gain,

using InputPiece = Vec<scalar_t, 16 / sizeof(scalar_t)>;

template <class Visit>
DEVICE void for_own_pieces(Visit visit) {
    constexpr int STEP = THREADS * InputPiece::SIZE;
    _Pragma("unroll 8") for (int start = 0; start < K; start += STEP) {
        const int k = start + threadIdx.x * InputPiece::SIZE;
        visit(k, K % STEP == 0 || k < K);
    }
}

// The block's own copy of the normalised inputs. It lies after the memory for the sums.
DEVICE const scalar_t* normalised(const scalar_t* x, const scalar_t* gain, index_t rows) {
    using Piece = InputPiece;
    constexpr int WARPS = THREADS / 32;
    scalar_t* staged = reinterpret_cast<scalar_t*>(dynamic_shared() + STAGED_AT);
    float* squares = reinterpret_cast<float*>(staged + M * K);
    // The gains wait where the results will lie, so that no load from DRAM is left for after the barrier.
    for (int m = 0; m < rows; ++m) {
        float sum = 0.0f;
        for_own_pieces([&](int k, bool exists) {
            const Piece inputs = load<Piece>(x + m * K + k, exists);
            store(staged + m * K + k, load<Piece>(gain + k, exists), exists);
            UNROLL for (int i = 0; i < Piece::SIZE; ++i) sum += inputs.get(i) * inputs.get(i);
        });
        UNROLL for (int mask = 16; mask; mask /= 2) sum += __shfl_xor_sync(0xffffffffu, sum, mask);
        store(squares + m * WARPS + threadIdx.x / 32, sum, threadIdx.x % 32 == 0);
    }
    __syncthreads();  // the warps' sums of squares are stored
    for (int m = 0; m < rows; ++m) {
        float sum = 0.0f;
        UNROLL for (int warp = 0; warp < WARPS; ++warp) sum += load<float>(squares + m * WARPS + warp);
        const float factor = rsqrtf(sum * (1.0f / K) + EPS);
        for_own_pieces([&](int k, bool exists) {
            const Piece inputs = load<Piece>(x + m * K + k, exists), gains = load<Piece>(staged + m * K + k, exists);
            Piece result = {};
            UNROLL for (int i = 0; i < Piece::SIZE; ++i) result.set(i, inputs.get(i) * factor * gains.get(i));
            store(staged + m * K + k, result, exists);
        });
    }
    __syncthreads();  // the inputs are normalised
    return staged;
}
#else
#define GAIN_PARAM
#endif

#if ROTATES
#define ANGLE_PARAMS const scalar_t* __restrict__ cos, const scalar_t* __restrict__ sin,
#define ANGLES cos, sin
#else
#define ANGLE_PARAMS
#define ANGLES nullptr, nullptr
#endif

#undef EPILOGUE_PARAMS
#undef EPILOGUE
#define WEIGHT_PARAMS PART_PARAMS GAIN_PARAM
#if CACHED
#define EPILOGUE_PARAMS ANGLE_PARAMS const int* __restrict__ position, scalar_t* __restrict__ y, scalar_t* k_cache, scalar_t* v_cache
#define EPILOGUE BIASES, nullptr, y, ANGLES, position, k_cache, v_cache, KEYS_NOW
#else
#define EPILOGUE_PARAMS RESIDUAL_PARAM scalar_t* __restrict__ y
#define EPILOGUE BIASES, RESIDUAL_ARG, y
#endif

// As Epilogue, for one run of sums.
struct Finish {
    Parts<const scalar_t*> biases;
    const scalar_t* residual;
    scalar_t* y;
    const scalar_t *cos, *sin;
    const int* position;
    scalar_t *k_cache, *v_cache;
    index_t keys;

    template <int RUN>
    struct Addends {
        float added[RUN], cos[RUN], sin[RUN];
        int position;
    };

    template <int RUN, bool>
    DEVICE Addends<RUN> read(index_t offset, index_t n, bool exists = true) const {
        Addends<RUN> addends = {};
        UNROLL for (int i = 0; i < RUN; ++i) {
            index_t row = weight_row(n + i);
            const index_t angle = offset / N * HEAD_SIZE + row % HEAD_SIZE;
            if (ROTATES) addends.cos[i] = load_float(cos + angle, exists), addends.sin[i] = load_float(sin + angle, exists);
            if (HAS_BIAS) {
                const scalar_t* bias = biases.of(row);
                addends.added[i] = load_float(bias + row);
            }
            if (HAS_RESIDUAL) addends.added[i] += load_float(residual + offset, exists);
        }
        if (CACHED) addends.position = load<int>(position);
        return addends;
    }

    template <int RUN>
    DEVICE void write(index_t offset, const float* sums, const Addends<RUN>& addends, bool exists) const {
        const auto put = [&](scalar_t* to, float value, bool active) {
            Vec<scalar_t, 1> result = {};
            result.set(0, value);
            store(to, result, exists && active);
        };
        float values[RUN];
        UNROLL for (int i = 0; i < RUN; ++i) values[i] = sums[i] + addends.added[i];
        if (!CACHED) return put(y + offset / RUN, activate(values[0]) * (GATED ? values[RUN - 1] : 1.0f), true);

        const index_t n = pop_digit<N>(offset), m = offset;
        UNROLL for (int i = 0; i < RUN; ++i) {
            const float turned = values[i] * addends.cos[i] + (i ? values[0] : -values[RUN - 1]) * addends.sin[i];
            const float value = ROTATES && n < THIRD ? turned : values[i];
            index_t row = weight_row(n + i);
            scalar_t* to = parts_of(y, k_cache, v_cache).of(row);
            const index_t head = m * ((THIRD - SECOND) / HEAD_SIZE) + row / HEAD_SIZE;
            to += n < SECOND ? m * SECOND + row : (head * keys + addends.position) * HEAD_SIZE + row % HEAD_SIZE;
            put(to, value, n < SECOND || within(addends.position, keys));
        }
    }
};
