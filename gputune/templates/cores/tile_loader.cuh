// Moves an operand's tiles from global to shared memory.
//
// An operand is a ROWS x K matrix for each group, however it is stored. It provides:
//   K_MAJOR                  whether consecutive k, rather than consecutive rows, lie side by side
//   VEC                      how many such neighbours one access moves
//   row(group, i)            what can be worked out about a row before the main loop
//   locate(row, tile, k)     the Element at depth tile * BLOCK_K + k
#include CORE_HEADER
#include "cores/writer.cuh"

constexpr index_t K_TILES = K > BLOCK_K * SPLIT_K ? ceil_div(K, BLOCK_K) : SPLIT_K;  // at least one for each share

// blockIdx.x names the group and the tile, and blockIdx.y one of the SPLIT_K shares of the depth. With WHOLE_TILES, so
// many tiles are not split. Only those that would leave SMs idle in the last wave are, and their shares follow along x.
struct Task {
    uindex_t tile = blockIdx.x;
    index_t share = SPLIT_K > 1 ? blockIdx.y : 0;
    bool is_split = SPLIT_K > 1 && (!WHOLE_TILES || blockIdx.x >= WHOLE_TILES);

    DEVICE Task() {
        if (WHOLE_TILES && is_split) share = (tile - WHOLE_TILES) % SPLIT_K, tile = WHOLE_TILES + (tile - WHOLE_TILES) / SPLIT_K;
    }
    DEVICE uindex_t split_tile() const { return tile - WHOLE_TILES; }

    // The first LONGER shares have one more tile of the depth than the others.
    static constexpr index_t SHORTER = K_TILES / SPLIT_K, LONGER = K_TILES % SPLIT_K;
    DEVICE index_t first_k_tile() const { return share * SHORTER + (LONGER ? smaller(share, LONGER) : 0); }
    DEVICE index_t k_tiles() const { return is_split ? SHORTER + (LONGER && share < LONGER) : K_TILES; }
};

struct Element {
    index_t offset;
    bool exists;  // false in a convolution's padding
};

#if SCALED
#include "cores/scaled.cuh"
#else
constexpr int PARTS = 1;
#endif

template <index_t ROWS_, index_t ROW_STRIDE, index_t K_STRIDE, index_t GROUP_STRIDE, bool K_MAJOR_, int VEC_>
struct Matrix {
    static constexpr index_t ROWS = ROWS_;
    static constexpr bool K_MAJOR = K_MAJOR_;
    static constexpr int VEC = VEC_;
    using Row = index_t;

    static DEVICE Row row(index_t group, index_t i) { return group * GROUP_STRIDE + i * ROW_STRIDE; }
    static DEVICE index_t line(index_t group, index_t i) { return group * ROWS + i; }
    static DEVICE Element locate(Row row, index_t tile, int k) {
        return {row + k * K_STRIDE + tile * (BLOCK_K * K_STRIDE), true};
    }
};

// A line is a run of neighbours in global memory: a row if K_MAJOR, or else one k of every row.
// A block uses the first USED of the tile's rows, which are a power of two. RAGGED: they may pass the operand's edge.
// ROWS_BEFORE counts those of the other operand's tile, if that comes first.
template <class Operand, class Tile, int USED, bool RAGGED, int ROWS_BEFORE = 0>
struct TileLoader {
    static constexpr bool K_MAJOR = Operand::K_MAJOR;
    static constexpr int VEC = Operand::VEC;
    static constexpr int LINES = K_MAJOR ? Tile::ROWS : BLOCK_K;
    static constexpr int LINE_VECS = (K_MAJOR ? BLOCK_K : Tile::ROWS) / VEC;
    static constexpr int LINE_THREADS = smaller(smaller(LINE_VECS, Tile::MAX_LINE_THREADS), THREADS);
    static constexpr int PASS_LINES = THREADS / LINE_THREADS;
    static constexpr int ALONG = LINE_VECS / LINE_THREADS;
    static constexpr int ACROSS = ceil_div(K_MAJOR ? ceil_div(USED, 16) * 16 : LINES, PASS_LINES);
    static constexpr bool RAGGED_K = K != K_TILES * BLOCK_K;
    static_assert(QUANTIZED || (K_MAJOR ? K : Operand::ROWS) % VEC == 0, "a vector must not straddle the operand's edge");
    using Vector = Vec<scalar_t, VEC>;

    const scalar_t* data;
    typename Operand::Row rows[K_MAJOR ? ACROSS : ALONG];
    Vector staged[REGISTER_TILES][ACROSS][ALONG];

    static DEVICE bool has_work() { return PASS_LINES <= LINES || threadIdx.x < LINES * LINE_THREADS; }
    static DEVICE int line(int across) {
        return Tile::spread(threadIdx.x / LINE_THREADS) + Tile::spread(across * PASS_LINES);
    }
    static DEVICE int position(int along) { return int(threadIdx.x % LINE_THREADS) * VEC + along * LINE_THREADS * VEC; }

    // The thread's own part is kept apart from the constant one, which then costs no instruction.
    static DEVICE stored_t* destination(stored_t* smem, int across, int along) {
        return smem + Tile::store_offset(line(0), position(0), Tile::spread(across * PASS_LINES), along * LINE_THREADS * VEC);
    }

    DEVICE TileLoader(const scalar_t* data, Group group, index_t first_row, index_t all_rows) : data(data) {
        UNROLL for (int i = 0; i < (K_MAJOR ? ACROSS : ALONG); ++i) {
            const int own = K_MAJOR ? line(i) % LINES : position(i);
            index_t row = first_row + (USED < Tile::ROWS ? smaller(own, USED - (K_MAJOR ? 1 : VEC)) : own);
            // Rows past the edge repeat the last one. Their sums are never written, so the loop needs no test.
            if (RAGGED) row = smaller(row, all_rows - (K_MAJOR ? 1 : VEC));
            rows[i] = Operand::row(group, row);
        }
    }

    DEVICE Element locate(index_t tile, int across, int along) const {
        const int k = K_MAJOR ? position(along) : line(across);
        const Element element = Operand::locate(rows[K_MAJOR ? across : along], tile, k);
        return {element.offset, element.exists && has_work() && (!RAGGED_K || tile * BLOCK_K + k < K)};
    }

    // Global memory to registers.
    DEVICE void fetch(index_t tile, int set) {
        UNROLL for (int i = 0; i < ACROSS; ++i)
            UNROLL for (int j = 0; j < ALONG; ++j) {
                const Element element = locate(tile, i, j);
                staged[set][i][j] = load<Vector>(data + element.offset, element.exists);
            }
    }

    static DEVICE Vector rounded(Vector values) {
#if ROUNDS_TO_TF32
        // The tensor core ignores the lowest 13 bits, so it is enough to add half of the last one that it keeps.
        UNROLL for (int v = 0; v < VEC; ++v)
            values.set(v, fmaf(__int_as_float(__float_as_int(values.get(v)) & 0xff800000), 0x1p-11f, values.get(v)));
#endif
        return values;
    }

    // What this thread has copied is rounded where it lies.
    DEVICE void round_copies(stored_t* smem) const {
        UNROLL for (int i = 0; i < ACROSS; ++i)
            UNROLL for (int j = 0; j < ALONG; ++j)
                store(destination(smem, i, j), rounded(load<Vector>(destination(smem, i, j), has_work())), has_work());
    }

#if SCALED
    Factors<Tile, VEC> factors[K_MAJOR ? ACROSS : ALONG];

    DEVICE void read_factors() {
        UNROLL for (int i = 0; i < (K_MAJOR ? ACROSS : ALONG); ++i)
            factors[i].read(ROWS_BEFORE + (K_MAJOR ? line(i) : position(i)), has_work());
    }
#endif

    // Registers to shared memory.
    DEVICE void deposit(stored_t* smem, int set) const {
        UNROLL for (int i = 0; i < ACROSS; ++i)
            UNROLL for (int j = 0; j < ALONG; ++j) {
                stored_t* to = destination(smem, i, j);
#if SCALED
                factors[K_MAJOR ? i : j].store_scaled(to, staged[set][i][j], has_work());
#else
                if constexpr (Tile::TRANSPOSES) {
                    UNROLL for (int v = 0; v < VEC; ++v) store(to + v * Tile::ROWS, staged[set][i][j].get(v), has_work());
                } else if constexpr (sizeof(stored_t) > sizeof(scalar_t)) {
                    Vec<stored_t, VEC> wide;
                    UNROLL for (int v = 0; v < VEC; ++v) wide.set(v, staged[set][i][j].get(v));
                    store(to, wide, has_work());
                } else {
                    store(to, rounded(staged[set][i][j]), has_work());
                }
#endif
            }
    }

    // Global straight to shared memory.
    DEVICE void copy(index_t tile, stored_t* smem) const {
        static_assert(!Tile::TRANSPOSES || VEC == 1, "an asynchronous copy cannot transpose a vector");
        static_assert(sizeof(Vector) == VEC * sizeof(stored_t), "an asynchronous copy cannot widen");
        if (!has_work()) return;
        UNROLL for (int i = 0; i < ACROSS; ++i)
            UNROLL for (int j = 0; j < ALONG; ++j) {
                const Element element = locate(tile, i, j);
                copy_async<sizeof(Vector)>(destination(smem, i, j),
                                           data + (element.exists ? element.offset : 0), element.exists);
            }
    }
};

#if QUANTIZED

// The codes wait in registers as they are, and are widened on their way into shared memory.
template <class Operand, class Tile, int USED, bool RAGGED, int>
struct WeightLoader : TileLoader<Operand, Tile, USED, RAGGED> {
    using Base = TileLoader<Operand, Tile, USED, RAGGED>;
    static_assert(Base::VEC == 8 && Base::K_MAJOR && STAGES <= 2, "codes are widened eight at a time, in registers");

    PackedWeights weights;
    Codes<8> codes[REGISTER_TILES][Base::ACROSS][Base::ALONG];

    DEVICE WeightLoader(PackedWeights weights, Group group, index_t first_row, index_t all_rows)
        : Base(nullptr, group, first_row, all_rows), weights(weights) {}

    DEVICE void fetch(index_t tile, int set) {
        UNROLL for (int i = 0; i < Base::ACROSS; ++i)
            UNROLL for (int j = 0; j < Base::ALONG; ++j)
                codes[set][i][j].fetch(weights, this->rows[i], tile * BLOCK_K + Base::position(j), this->locate(tile, i, j).exists);
    }

    template <class Eight>
    static DEVICE void widen(stored_t* to, const Eight& eight) {
        if constexpr (Tile::TRANSPOSES) {
            UNROLL for (int v = 0; v < 8; ++v) store(to + v * Tile::ROWS, eight.get(v), Base::has_work());
        } else {
            Vec<stored_t, Base::VEC> wide = {};
            UNROLL for (int v = 0; v < 8; ++v) {
                if constexpr (HALF_WEIGHTS) wide.pairs[v / 2] = eight.halves(v / 2 * 2, eight.scales[0]);
                else wide.set(v, eight.get(v));
            }
            store(to, wide, Base::has_work());
        }
    }

    DEVICE void deposit(stored_t* smem, int set) const {
        UNROLL for (int i = 0; i < Base::ACROSS; ++i)
            UNROLL for (int j = 0; j < Base::ALONG; ++j) widen(Base::destination(smem, i, j), codes[set][i][j]);
    }
};
#else
template <class Operand, class Tile, int USED, bool RAGGED, int ROWS_BEFORE>
using WeightLoader = TileLoader<Operand, Tile, USED, RAGGED, ROWS_BEFORE>;
#endif
