// Tiles of queries, keys and values in shared memory. A line holds a head's row, and zeros up to DEPTH.
#include "ops/attention/common.cuh"

#if SCALED
#include "cores/halves.cuh"
#endif

using stored_t = STORED_TYPE;

// An odd number of 16-byte pieces puts any 8 lines in a row into different banks.
constexpr int LINE = DEPTH + 16 / sizeof(stored_t);
static_assert(LINE * sizeof(stored_t) % 32 == 16, "DEPTH must be a whole number of 32-byte pieces");
static_assert(THREADS * WARP_M == 32 * BLOCK_M, "each warp has its own queries");

DEVICE stored_t* query_tile() { return reinterpret_cast<stored_t*>(dynamic_shared()); }
DEVICE stored_t* key_tile() { return query_tile() + BLOCK_M * LINE; }
DEVICE stored_t* value_tile() { return key_tile() + BLOCK_N * LINE; }

// Brings in one tile after another, while the block computes between `fetch` and `land`.
template <int LINES, index_t STRIDE>
struct Loader {
    using Piece = Vec<scalar_t, VEC>;
    static constexpr int PIECES = DEPTH / VEC, LINE_THREADS = smaller(PIECES & -PIECES, 32);
    static constexpr int AT_ONCE = THREADS / LINE_THREADS, ACROSS = PIECES / LINE_THREADS;
    static constexpr int COUNT = ceil_div(LINES, AT_ONCE) * ACROSS;
    static constexpr bool CONVERTS = SCALED || sizeof(stored_t) != sizeof(scalar_t);
    static constexpr bool COPIES = ASYNC && !CONVERTS && sizeof(Piece) >= 4;
    static constexpr bool STAGES = !COPIES && COUNT * ceil_div(sizeof(Piece), 4) <= MOST_STAGED;

    const int line = threadIdx.x / LINE_THREADS, column = threadIdx.x % LINE_THREADS * VEC;
    const scalar_t* from;
    stored_t* to;
    float factor;
    Piece staged[STAGES ? COUNT : 1];

    DEVICE Loader(const scalar_t* first, stored_t* tile, float factor)
        : from(first + line * STRIDE + column), to(tile + line * LINE + column), factor(factor) {}

    static DEVICE int down(int i) { return i / ACROSS * AT_ONCE; }
    static DEVICE int along(int i) { return i % ACROSS * LINE_THREADS * VEC; }
    DEVICE bool in_tile(int i) const { return LINES % AT_ONCE == 0 || line + down(i) < LINES; }

    DEVICE void put(int i, const Piece& piece) const {
        if constexpr (CONVERTS) {
            Vec<stored_t, VEC> widened = {};
            UNROLL for (int at = 0; at < VEC; ++at) widened.set(at, SCALED ? piece.get(at) * factor : piece.get(at));
            store(to + down(i) * LINE + along(i), widened, in_tile(i));
        } else {
            store(to + down(i) * LINE + along(i), piece, in_tile(i));
        }
    }

    // Lines from `left` on are zeros.
    DEVICE void fetch(index_t left) {
        const int lines = int(smaller<index_t>(left, LINES)) - line;
        const auto source = [&](int i) { return from + down(i) * STRIDE + along(i); };
        const auto exists = [&](int i) {
            return down(i) < lines && (DEPTH == HEAD_SIZE || column + along(i) < HEAD_SIZE);
        };
        if constexpr (COPIES) {
            UNROLL for (int i = 0; i < COUNT; ++i)
                if (in_tile(i)) copy_async<sizeof(Piece)>(to + down(i) * LINE + along(i), source(i), exists(i));
            commit_copies();
        } else if constexpr (STAGES) {
            UNROLL for (int i = 0; i < COUNT; ++i) staged[i] = load<Piece>(source(i), exists(i));
        } else {
            _Pragma("unroll 4") for (int i = 0; i < COUNT; ++i) put(i, load<Piece>(source(i), exists(i)));
        }
        from += LINES * STRIDE;
    }

    // The block's barrier frees the tile. Loads into registers need not wait for that, and if they came after it, ptxas
    // would move them down to their stores.
    DEVICE void fetch_at_barrier(index_t left) {
        if constexpr (STAGES) fetch(left);
        __syncthreads();
        if constexpr (!STAGES) fetch(left);
    }

    DEVICE void land() const {
        if constexpr (COPIES) wait_copies<0>();
        if constexpr (STAGES) UNROLL for (int i = 0; i < COUNT; ++i) put(i, staged[i]);
    }
};

// Two lanes, `mask` apart, each hold a low and a high thing. The `upper` lane gets both high ones, and the other both
// low ones; in each, the lower lane's is `first`.
template <class T>
DEVICE void trade(T& first, T& second, T low, T high, bool upper, int mask) {
    const T theirs = __shfl_xor_sync(0xffffffffu, upper ? low : high, mask);
    first = upper ? theirs : low;
    second = upper ? high : theirs;
}

// Two numbers in a word, on a GPU with no instruction for that.
DEVICE unsigned pack_singly(float low, float high) {
    Vec<stored_t, 2> pair = {};
    pair.set(0, low);
    pair.set(1, high);
    return *reinterpret_cast<const unsigned*>(&pair);
}
