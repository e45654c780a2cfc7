// The element type bfloat16: the upper half of a float. Converting needs no instruction of its own.

struct bf16 { unsigned short bits; };
using scalar_t = bf16;

// Ties go to even.
DEVICE unsigned float_to_bfloat(float value) {
    const unsigned bits = __float_as_int(value);
    return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

template <int N>
struct alignas(2 * N) Vec<bf16, N> {
    static constexpr int SIZE = N;
    unsigned pairs[N / 2];
    DEVICE float get(int i) const { return __int_as_float(i % 2 ? pairs[i / 2] & 0xffff0000u : pairs[i / 2] << 16); }
    DEVICE void set(int i, float value) {
        const unsigned bits = float_to_bfloat(value);
        pairs[i / 2] = i % 2 ? (pairs[i / 2] & 0xffffu) | bits << 16 : (pairs[i / 2] & 0xffff0000u) | bits;
    }
};

template <>
struct Vec<bf16, 1> {
    static constexpr int SIZE = 1;
    unsigned short bits;
    DEVICE float get(int) const { return __int_as_float(unsigned(bits) << 16); }
    DEVICE void set(int, float value) { bits = float_to_bfloat(value); }
};
