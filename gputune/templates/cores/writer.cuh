// Takes a block's sums through the epilogue to y.
//
// The operator's Output provides:
//   CHANNELS, ALONG_CHANNELS   how many channels y has, and whether n runs along them
//   place(group, m, n)         the Place of a sum
#include "cores/weights.cuh"
#include "cores/warp.cuh"

// Which product of the batch, and how many rows and columns it has in this call.
struct Group {
    index_t index, rows, columns;
#if IMAGE_VARIES
    Image image;
#endif
    DEVICE Group(index_t index, index_t rows = M, index_t columns = N) : index(index), rows(rows), columns(columns) {}
    DEVICE operator index_t() const { return index; }
};

struct BlockCorner {
    Group group;
    index_t m, n;
};

constexpr bool RAGGED_M = M_VARIES || M % BLOCK_M, RAGGED_N = N_VARIES || N % STEP_N;

struct Place {
    index_t offset, channel;
    bool exists = true;
};

#if GATHERS

// Passes the sums through shared memory, so that neighbouring lanes write neighbours in y whatever its alignment.
// With WHOLE_IMAGES a block has whole images of an NCHW output, in each of which its rows follow one another.
template <class WarpCore>
struct Source {
    static constexpr int RUN = WRITE_VEC, PITCH = BLOCK_N + 4, SIZE = BLOCK_M * STEP_N;
    // Along rows, a thread keeps to the same few columns, so that their places in y are worked out once.
    static constexpr int RUNS = BLOCK_N / RUN, ROW_THREADS = smaller(RUNS & -RUNS, THREADS);
    static constexpr int ALONG = RUNS / ROW_THREADS, AT_ONCE = THREADS / ROW_THREADS;
    static constexpr int SUMS = RUN * (WHOLE_IMAGES ? ceil_div(SIZE / RUN, THREADS) : ceil_div(BLOCK_M, AT_ONCE) * ALONG);
    static_assert(WarpCore::STAGING_BYTES + 4 * BLOCK_M * PITCH <= SHARED_BYTES, "the launch must cover the sums");

    WarpCore& core;

    static DEVICE bool has_work() { return true; }

    static DEVICE float* address(unsigned m, unsigned n) {
        float* smem = reinterpret_cast<float*>(dynamic_shared() + WarpCore::STAGING_BYTES);
        return smem + (WHOLE_IMAGES ? (n / IMAGE * BLOCK_M + m) * IMAGE + n % IMAGE : m * PITCH + n);
    }

    DEVICE Spot spot(int r) const {
        if constexpr (!WHOLE_IMAGES) {
            const int m = r / ALONG * AT_ONCE + threadIdx.x / ROW_THREADS;
            return {m, int(r % ALONG * ROW_THREADS + threadIdx.x % ROW_THREADS) * RUN, BLOCK_M % AT_ONCE == 0 || m < BLOCK_M};
        }
        index_t index = (r * THREADS + threadIdx.x) * RUN;
        const bool exists = (r + 1) * THREADS * RUN <= SIZE || index < SIZE;
        const int n = pop_digit<IMAGE>(index), m = pop_digit<BLOCK_M>(index);
        return {m, int(index) * IMAGE + n, exists};
    }

    DEVICE void gather() const {
        constexpr int VEC = WHOLE_IMAGES ? 1 : WarpCore::RUN;
        __syncthreads();  // shared memory is free for the sums
        if (SPLIT_WARPS == 1 || warp_agrees(in_first_slice()))
            core.drain([&](int r, const float* sums) {
                const Spot at = core.spot(r);
                UNROLL for (int i = 0; i < WarpCore::RUN; i += VEC) {
                    Vec<float, VEC> run;
                    UNROLL for (int v = 0; v < VEC; ++v) run.set(v, sums[i + v]);
                    store(address(at.m, at.n + i), run, STEP_N == BLOCK_N || at.n + i < STEP_N);
                }
            });
    }

    DEVICE Vec<float, RUN> gathered(int r) const {
        const Spot at = spot(r);
        const float* from = WHOLE_IMAGES ? address(0, 0) + (r * THREADS + threadIdx.x) * RUN : address(at.m, at.n);
        return load<Vec<float, RUN>>(from, at.exists);
    }
};

#else

// Each thread writes its own sums.
template <class WarpCore>
struct Source {
    static constexpr int RUN = WarpCore::RUN, SUMS = WarpCore::SUMS;

    WarpCore& core;

    static DEVICE bool has_work() { return in_first_slice(); }
    DEVICE Spot spot(int r) const { return core.spot(r); }

    template <class Emit>
    DEVICE void drain(Emit emit) const {
        if (WarpCore::STAGING_BYTES) __syncthreads();  // every warp is done with the operands
        if (SPLIT_WARPS == 1 || warp_agrees(has_work())) core.drain(emit);
    }
};

#endif

// Bias and residual are read a batch of pieces at a time, so that a batch costs one round trip. The caller reads the
// first, as early as its registers allow; or else a larger one is read once gathering has freed those of the sums.
template <class Output, class WarpCore>
struct Writer {
    using Sums = Source<WarpCore>;
    static constexpr int RUN_PIECES = Sums::RUN / WRITE_VEC, PIECES = Sums::SUMS / WRITE_VEC;
    static constexpr int BATCH_PIECES = smaller(PIECES, MOST_PIECES);
    static_assert(Sums::RUN % WRITE_VEC == 0, "a written vector must not straddle a run");

    Sums source;
    BlockCorner corner;
    Finish epilogue;
    decltype(epilogue.template read<WRITE_VEC, Output::ALONG_CHANNELS>(0, 0)) addends[BATCH_PIECES];
    const scalar_t* bias;
    float next_biases[BATCH_PIECES];  // of the channel that a piece of a whole image may run on into

    DEVICE Writer(WarpCore& core, BlockCorner corner, Epilogue epilogue)
        : source{core}, corner(corner), epilogue{epilogue}, bias(epilogue.bias) {}

    DEVICE Place place(int piece) const {
        const Spot at = source.spot(piece / RUN_PIECES);
        const index_t m = corner.m + at.m, n = corner.n + at.n + piece % RUN_PIECES * WRITE_VEC;
        Place found = Output::place(corner.group, m, n);
        found.exists &= at.exists && (!RAGGED_M || m < corner.group.rows) && (!RAGGED_N || n < corner.group.columns);
        return found;
    }

    DEVICE void read_batch(int first) {
        constexpr index_t LAST = Output::CHANNELS - (Output::ALONG_CHANNELS ? WRITE_VEC : 1);
        constexpr bool OVERHANGS = GATHERS || RAGGED_M || RAGGED_N;
        UNROLL for (int i = 0; i < BATCH_PIECES; ++i) {
            if (first + i >= PIECES) break;
            const Place at = place(first + i);
            const index_t channel = OVERHANGS ? smaller(at.channel, LAST) : at.channel;
            addends[i] = epilogue.read<WRITE_VEC, Output::ALONG_CHANNELS>(at.offset, channel, at.exists && Sums::has_work());
            if (WHOLE_IMAGES && HAS_BIAS) next_biases[i] = load_float(bias + smaller(channel + 1, LAST));
        }
    }

    DEVICE void write_piece(int piece, const float* sums) const {
        const int slot = piece % BATCH_PIECES;
        const int left = WHOLE_IMAGES ? IMAGE - source.spot(piece).n % IMAGE : WRITE_VEC;
        const Place at = place(piece);
        epilogue.write(at.offset, sums, addends[slot], at.exists, [&](int i, float own) { return i < left ? own : next_biases[slot]; });
    }

    DEVICE void write() {
#if GATHERS
        source.gather();
        UNROLL for (int first = 0; first < PIECES; first += BATCH_PIECES) {
            if (first || !READS_EARLY) read_batch(first);
            if (!first) __syncthreads();  // the sums are gathered
            UNROLL for (int piece = first; piece < first + BATCH_PIECES; ++piece)
                if (piece < PIECES) write_piece(piece, source.gathered(piece).items);
        }
#else
        source.drain([&](int r, const float* sums) {
            UNROLL for (int piece = r * RUN_PIECES; piece < (r + 1) * RUN_PIECES; ++piece) {
                if (piece && piece % BATCH_PIECES == 0) read_batch(piece);
                write_piece(piece, sums + piece % RUN_PIECES * WRITE_VEC);
            }
        });
#endif
    }
};
