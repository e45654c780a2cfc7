// Vectors of float16, as elements or as what tensor cores take.
#include "cores/half.cuh"

// Halves stay in pairs, or the compiler would give each a register of its own.
template <int N>
struct alignas(2 * N) Vec<f16, N> {
    static constexpr int SIZE = N;
    unsigned pairs[N / 2];
    DEVICE float get(int i) const { return half_to_float((unsigned short)(pairs[i / 2] >> (i % 2 * 16))); }
    DEVICE void set(int i, float value) {
        const unsigned bits = float_to_half(value);
        pairs[i / 2] = i % 2 ? (pairs[i / 2] & 0xffffu) | bits << 16 : (pairs[i / 2] & 0xffff0000u) | bits;
    }
};

template <>
struct Vec<f16, 1> {
    static constexpr int SIZE = 1;
    unsigned short bits;
    DEVICE float get(int) const { return half_to_float(bits); }
    DEVICE void set(int, float value) { bits = float_to_half(value); }
};
