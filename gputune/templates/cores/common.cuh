// Vectors and index arithmetic.
#include "cores/hardware.cuh"

#define UNROLL _Pragma("unroll")

// N elements that move in one access, and are computed with as floats.
template <class T, int N>
struct alignas(4 * N) Vec {
    static constexpr int SIZE = N;
    float items[N];
    DEVICE float get(int i) const { return items[i]; }
    DEVICE void set(int i, float value) { items[i] = value; }
};

#include DTYPE_HEADER

template <class T>
DEVICE float load_float(const T* from, bool active = true) { return load<Vec<T, 1>>(from, active).get(0); }

template <class T>
DEVICE constexpr T smaller(T a, T b) { return a < b ? a : b; }

DEVICE constexpr index_t ceil_div(index_t a, index_t b) { return (a + b - 1) / b; }

// Remove and return the last digit of `index` in base RADIX. Unsigned division by a constant is the cheaper one.
template <index_t RADIX>
DEVICE index_t pop_digit(index_t& index) {
    const index_t digit = uindex_t(index) % uindex_t(RADIX);
    index = uindex_t(index) / uindex_t(RADIX);
    return digit;
}

DEVICE bool within(index_t position, index_t size) { return uindex_t(position) < uindex_t(size); }

template <int BLOCK_THREADS>
DEVICE index_t global_thread_idx() { return index_t(blockIdx.x) * BLOCK_THREADS + index_t(threadIdx.x); }
