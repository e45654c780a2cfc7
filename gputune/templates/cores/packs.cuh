// For generated kernels whose threads each compute several elements, called lanes.
#include "cores/generated.cuh"

constexpr int lane = 0;  // outside of EACH

// The lanes whose numbers have no other bits than these.
#define EACH(bits) _Pragma("unroll") for (int lane = 0; lane <= (bits); ++lane) if (!(lane & ~(bits)))

// N elements that move in one access.
template <class T, int N, bool IN_WORDS = (sizeof(T) < 4 && N * sizeof(T) >= 4)>
struct alignas(N * sizeof(T)) Pack {
    T items[N];
    DEVICE T get(int i) const { return items[i]; }
    DEVICE void set(int i, T value) { items[i] = value; }
};

// Narrow ones stay in words, or the compiler would split the access. A pack starts as zeros, and is set once.
template <class T, int N>
struct alignas(N * sizeof(T)) Pack<T, N, true> {
    static constexpr int BITS = 8 * sizeof(T), MASK = (1 << BITS) - 1;
    unsigned words[N * BITS / 32];
    DEVICE T get(int i) const { return T(words[i * BITS / 32] >> (i * BITS % 32) & MASK); }
    DEVICE void set(int i, T value) { words[i * BITS / 32] |= unsigned(value & MASK) << (i * BITS % 32); }
};
