// y = activation(x + w), where some sizes are only known at launch. Axes arrive merged, innermost first, with a bit in
// X_AXES or W_AXES for each that an operand has. A thread makes VEC outputs, in runs of RUN that stay within a row.
#include "cores/epilogue.cuh"

constexpr unsigned long long ALL_AXES = ~0ull >> (64 - RANK);

// Where an output lies. It is divided out once, and then counted on.
struct Position {
    const index_t (&sizes)[RANK];
    index_t digits[RANK];

    DEVICE Position(const index_t (&sizes)[RANK], uindex_t index) : sizes(sizes) {
        UNROLL for (int axis = 0; axis < RANK - 1; ++axis) {
            digits[axis] = index % uindex_t(sizes[axis]);
            index /= uindex_t(sizes[axis]);
        }
        digits[RANK - 1] = index;
    }

    DEVICE void advance(int step) {
        digits[0] += step;
        UNROLL for (int axis = 0; axis < RANK - 1; ++axis)
            if (digits[axis] == sizes[axis]) digits[axis] = 0, ++digits[axis + 1];
    }

    DEVICE index_t offset(unsigned long long axes) const {
        index_t offset = 0;
        UNROLL for (int axis = RANK - 1; axis >= 0; --axis)
            if (axes >> axis & 1) offset = offset * sizes[axis] + digits[axis];
        return offset;
    }
};

// Adds an operand's share of the N outputs from `index` on. One that has every axis needs no position.
template <unsigned long long AXES, int N>
DEVICE void gather(float (&values)[N], const scalar_t* data, const index_t (&sizes)[RANK], index_t index) {
    constexpr int STEP = AXES == ALL_AXES ? N : smaller(N, RUN), WIDTH = AXES & 1 ? STEP : 1;
    Position position(sizes, index);
    UNROLL for (int first = 0; first < N; first += STEP, position.advance(STEP)) {
        const auto part = load<Vec<scalar_t, WIDTH>>(data + (AXES == ALL_AXES ? index : position.offset(AXES)));
        UNROLL for (int i = 0; i < STEP; ++i) values[first + i] += part.get(i % WIDTH);
    }
}

template <int N>
DEVICE void add(const scalar_t* x, const scalar_t* w, const Epilogue& epilogue, const index_t (&sizes)[RANK], index_t index) {
    float sums[N];
    UNROLL for (int i = 0; i < N; ++i) sums[i] = -0.0f;  // which changes nothing that it is added to
    gather<X_AXES>(sums, x, sizes, index);
    gather<W_AXES>(sums, w, sizes, index);
    epilogue.write(index, sums, Addends<N, false>{});
}

extern "C" __global__ void __launch_bounds__(THREADS)
ENTRY()(const scalar_t* __restrict__ x, const scalar_t* __restrict__ w, EPILOGUE_PARAMS SIZE_PARAMS) {
    const index_t sizes[] = {AXIS_SIZES}, elements = ELEMENTS_NOW, first = global_thread_idx<THREADS>() * VEC;
    if (first + VEC <= elements) return add<VEC>(x, w, EPILOGUE, sizes, first);
    // The last few elements, which do not fill a vector.
    if (RUN < VEC) {
        _Pragma("unroll 1") for (index_t index = first; index < elements; ++index) add<1>(x, w, EPILOGUE, sizes, index);
    }
}
