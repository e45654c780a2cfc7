// y = activation(x + w). Axes arrive merged, innermost first; a stride of 0 broadcasts an operand along that axis.
#include "cores/epilogue.cuh"

constexpr index_t VECTORS = ELEMENTS / VEC;

template <int AXIS = 0>
DEVICE void add_offsets(index_t index, index_t& x_offset, index_t& w_offset) {
    constexpr index_t SIZE = SIZES[AXIS], X_STRIDE = X_STRIDES[AXIS], W_STRIDE = W_STRIDES[AXIS];
    const index_t position = AXIS == RANK - 1 ? index : pop_digit<SIZE>(index);
    x_offset += position * X_STRIDE;
    w_offset += position * W_STRIDE;
    if constexpr (AXIS < RANK - 1) add_offsets<AXIS + 1>(index, x_offset, w_offset);
}

// An operand's share of the VEC outputs from `index` on. A WHOLE operand has the output's shape.
template <bool IS_X>
struct Operand {
    static constexpr bool WHOLE = IS_X ? X_WHOLE : W_WHOLE;
    static constexpr bool REPEATS = (IS_X ? X_STRIDES[0] : W_STRIDES[0]) == 0;
    static constexpr int RUN = WHOLE || SIZES[0] % VEC == 0 ? VEC : 1;  // outputs that one access serves
    static constexpr int WIDTH = REPEATS ? 1 : RUN;

    Vec<scalar_t, WIDTH> parts[VEC / RUN];

    static DEVICE index_t offset(index_t index) {
        index_t x_offset = 0, w_offset = 0;
        add_offsets(index, x_offset, w_offset);
        return WHOLE ? index : IS_X ? x_offset : w_offset;
    }

    DEVICE void fetch(const scalar_t* data, index_t index, bool active) {
        UNROLL for (int i = 0; i < VEC / RUN; ++i)
            parts[i] = load<Vec<scalar_t, WIDTH>>(data + offset(index + i * RUN), active);
    }

    DEVICE float get(int i) const { return parts[i / RUN].get(i % WIDTH); }
};

extern "C" __global__ void __launch_bounds__(THREADS)
ENTRY()(const scalar_t* __restrict__ x, const scalar_t* __restrict__ w, EPILOGUE_PARAMS) {
    const index_t first = index_t(blockIdx.x) * (THREADS * ITEMS) + index_t(threadIdx.x);
    const auto inside = [&](int item) {
        return (VECTORS && VECTORS % (THREADS * ITEMS) == 0) || first + item * THREADS < VECTORS;
    };

    // Issue every load before the first use.
    Operand<true> xs[ITEMS];
    Operand<false> ws[ITEMS];
    UNROLL for (int item = 0; item < ITEMS; ++item) {
        xs[item].fetch(x, (first + item * THREADS) * VEC, inside(item));
        ws[item].fetch(w, (first + item * THREADS) * VEC, inside(item));
    }
    UNROLL for (int item = 0; item < ITEMS; ++item) {
        float sums[VEC];
        UNROLL for (int i = 0; i < VEC; ++i) sums[i] = xs[item].get(i) + ws[item].get(i);
        if (inside(item)) EPILOGUE.write((first + item * THREADS) * VEC, sums, Addends<VEC, false>{});
    }

    // The last few elements, which do not fill a vector.
    if (ELEMENTS % VEC && first < ELEMENTS % VEC) {
        const index_t index = VECTORS * VEC + first;
        const float sum = load_float(x + Operand<true>::offset(index)) + load_float(w + Operand<false>::offset(index));
        EPILOGUE.write(index, &sum, Addends<1, false>{});
    }
}
