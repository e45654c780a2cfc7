// Brings bfloat16 and float32 numbers into float16's range. A launch of its own finds the exponents that each line of an
// operand spans. Scaled by a power of two, the line's largest number then lies in [2^14, 2^15).
#include "cores/common.cuh"
#include "cores/halves.cuh"

DEVICE float power_of_two(int power) { return __int_as_float(127 + power << 23); }

// Numbers that are scaled to less than this lose digits: up to 2^-25 each. A float32 is held as two float16.
constexpr int LOWEST_EXACT = sizeof(scalar_t) == 2 ? -17 : -3;

struct Extent {
    unsigned highest = 0, lowest = ~0u;  // as a float's bits; the lowest is less by one, so that zeros do not count

    DEVICE void take(unsigned high, unsigned low) { highest = max(highest, high), lowest = min(lowest, low); }

    // `piece(i)` loads the i-th of this thread's pieces, or zeros past the end.
    template <class Load>
    DEVICE void scan(index_t first, index_t step, index_t count, Load piece) {
        _Pragma("unroll 1") for (; first < count; first += 8 * step) {
            decltype(piece(0, true)) pieces[8];
            UNROLL for (int i = 0; i < 8; ++i) pieces[i] = piece(first + i * step, first + i * step < count);
            UNROLL for (int i = 0; i < 8; ++i)
                UNROLL for (int at = 0; at < pieces[0].SIZE; ++at) {
                    const unsigned magnitude = __float_as_int(pieces[i].get(at)) & 0x7fffffff;
                    take(magnitude, magnitude - 1);
                }
        }
    }

    // That of TEAM lanes, as one word with the upper half of each bound.
    template <int TEAM>
    DEVICE void publish(unsigned* to) {
        UNROLL for (int mask = 1; mask < TEAM; mask *= 2)
            take(__shfl_xor_sync(0xffffffffu, highest, mask), __shfl_xor_sync(0xffffffffu, lowest, mask));
        store(to, highest >> 16 << 16 | lowest >> 16, threadIdx.x % TEAM == 0);
    }

    // A long line is scanned in CHUNKS parts.
    template <int CHUNKS>
    static DEVICE Extent of(const unsigned* extents, index_t line) {
        constexpr int WIDTH = smaller(CHUNKS, 4);
        struct alignas(4 * WIDTH) Words { unsigned items[WIDTH]; };
        Extent whole;
        UNROLL for (int at = 0; at < CHUNKS; at += WIDTH)
            for (const unsigned word : load<Words>(extents + line * CHUNKS + at).items) whole.take(word, word << 16);
        return whole;
    }

    DEVICE int power(int most) const { return smaller(127 + 14 - int(highest >> 23), most); }
    DEVICE bool is_finite() const { return highest >> 23 < 255; }
    DEVICE bool is_zero() const { return highest >> 23 == 0; }
    DEVICE bool is_exact(int power) const { return int(lowest >> 23) - 127 + power >= LOWEST_EXACT; }
};
