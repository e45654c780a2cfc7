// A warp's share of the product on the V100's own tensor-core instruction. The four quad pairs make a 16 x 16 tile:
// bit 2 of the lane picks the rows of one, and bit 3 its columns.
#include "cores/hardware_volta.cuh"
#include "cores/warp.cuh"
#include "cores/halves.cuh"

using stored_t = f16;

DEVICE constexpr bool starts_oddly(int block, int warp) { return block > warp && (warp & (warp - 1)); }

// Lines lie as in global memory, with no padding. Within a line, pieces are swapped about by the line's number, so that
// the lines that are read together fall in different banks: 16 bytes of each of 8 rows, or 32 bytes at each of 4 depths.
template <class Operand, int ROWS_>
struct SharedTile {
    static constexpr int ROWS = ROWS_;
    static constexpr bool K_MAJOR = Operand::K_MAJOR;
    static constexpr bool TRANSPOSES = false;
    static constexpr int MAX_LINE_THREADS = THREADS;
    static constexpr int LINE = K_MAJOR ? BLOCK_K : ROWS, PIECE = K_MAJOR ? 8 : 16, PERIOD = 64 / PIECE;
    static constexpr int SIZE = ROWS * BLOCK_K;

    static DEVICE int line_offset(unsigned line, unsigned at) {
        constexpr unsigned TOGETHER = LINE < 64 ? 64 / LINE : 1;  // lines in 128 bytes
        return line * LINE + (at ^ line % PERIOD / TOGETHER * PIECE);
    }
    static DEVICE int offset(int row, int k) { return K_MAJOR ? line_offset(row, k) : line_offset(k, row); }
    static DEVICE int store_offset(int line, int at, int lines_on, int further) {
        return line_offset(line + lines_on % PERIOD, at + further % 64) + (lines_on / PERIOD * PERIOD * LINE + further / 64 * 64);
    }
    static DEVICE int spread(int line) { return line; }

    // From offset(r, c) to offset(r + row, c + k), for whole periods of lines. Along a line, the two share no bit,
    // unless a warp starts at a row such as 48. Then the swap is undone for the addition.
    static DEVICE int moved(int from, int row, int k) {
        const int lines = K_MAJOR ? row : k, along = K_MAJOR ? k : row;
        if constexpr (!K_MAJOR && (starts_oddly(BLOCK_M, WARP_M) || starts_oddly(BLOCK_N, WARP_N))) {
            const int swap = line_offset(unsigned(from) / LINE, 0) % LINE;
            return (((from ^ swap) + along) ^ swap) + lines * LINE;
        }
        return (from ^ along % 64) + (lines * LINE + along / 64 * 64);
    }
};

template <class TileA, class TileB>
struct Core {
    static constexpr int STEP_K = 8, TILES_M = WARP_M / 16, TILES_N = WARP_N / 16;
    static constexpr int SUMS = 8 * TILES_M * TILES_N, RUN = 4, STAGING_BYTES = 0;
    static constexpr bool PRELOADS = true;

    // Two instructions' worth. A lane has 8 depths of one row if K-major, or else 4 rows at each of 2 depths.
    struct Fragment { unsigned a[TILES_M][4], b[TILES_N][4]; };

    Warp warp;
    int own_a, own_b;
    float sums[TILES_M][TILES_N][8] = {};

    DEVICE int bit(int index) const { return warp.lane >> index & 1; }

    // Which row of the tile stands for which of the instruction is ours to choose. A K-major B's are chosen so that a
    // lane's four columns of sums lie side by side.
    DEVICE Core(Warp warp) : warp(warp) {
        const int member = warp.lane % 4, m = warp.m + 8 * bit(4) + 4 * bit(2), n = warp.n + 8 * bit(3);
        own_a = TileA::K_MAJOR ? TileA::offset(m + member, warp.k) : TileA::offset(m, warp.k + member);
        own_b = TileB::K_MAJOR ? TileB::offset(n + 4 * bit(1) + 2 * bit(4) + bit(0), warp.k)
                               : TileB::offset(n + 4 * bit(4), warp.k + member);
    }

    template <class Tile>
    static DEVICE void read_tile(unsigned (&f)[4], const f16* smem, int own, int row, int k) {
        constexpr int HALVES = Tile::K_MAJOR ? 8 : 4;
        UNROLL for (int at = 0; at < STEP_K; at += HALVES) {
            const auto part = load<Vec<f16, HALVES>>(smem + Tile::moved(own, row, k + at));
            UNROLL for (int i = 0; i < HALVES / 2; ++i) f[at / 2 + i] = part.pairs[i];
        }
    }

    // Where a word of a K-major fragment lies in its step.
    DEVICE int depth_of(int word) const { return 2 * word; }

    DEVICE void read(Fragment& f, const f16* smem_a, const f16* smem_b, int k) const {
        UNROLL for (int i = 0; i < TILES_M; ++i) read_tile<TileA>(f.a[i], smem_a, own_a, 16 * i, k);
        UNROLL for (int j = 0; j < TILES_N; ++j) read_tile<TileB>(f.b[j], smem_b, own_b, 16 * j, k);
    }

    DEVICE void multiply(const Fragment& f) {
        UNROLL for (int half = 0; half < 4; half += 2)
            UNROLL for (int i = 0; i < TILES_M; ++i)
                UNROLL for (int j = 0; j < TILES_N; ++j)
                    mma_8x8x4<TileA::K_MAJOR, TileB::K_MAJOR>(sums[i][j], f.a[i] + half, f.b[j] + half);
    }

    static DEVICE void multiply_row(float (&c)[TILES_N][8], const unsigned (&a)[4], const unsigned (&b)[TILES_N][4]) {
        UNROLL for (int half = 0; half < 4; half += 2)
            UNROLL for (int j = 0; j < TILES_N; ++j) mma_8x8x4<TileA::K_MAJOR, TileB::K_MAJOR>(c[j], a + half, b[j] + half);
    }

    DEVICE Spot spot_of_sum(int index) const {
        const int column = TileB::K_MAJOR ? 4 * bit(1) + (index & 4) / 2 : 2 * bit(1) + (index & 4);
        return {warp.m + index / 8 / TILES_N * 16 + (index & 2) + 8 * bit(4) + 4 * bit(2) + bit(0),
                warp.n + index / 8 % TILES_N * 16 + 8 * bit(3) + column + index % 2};
    }

    DEVICE float& sum(int index) { return sums[index / 8 / TILES_N][index / 8 % TILES_N][index % 8]; }

    DEVICE Spot spot(int r) const {
        return {warp.m + r / TILES_N / 2 * 16 + r / TILES_N % 2 * 2 + 8 * bit(4) + 4 * bit(2) + bit(0),
                warp.n + r % TILES_N * 16 + 8 * bit(3) + 4 * bit(1)};
    }

    // Sums 0, 1, 4 and 5 are one row, and the others the row two further on.
    template <class Emit>
    DEVICE void drain(Emit emit) {
        UNROLL for (int r = 0; r < SUMS / RUN; ++r) {
            const float* row = sums[r / TILES_N / 2][r % TILES_N] + r / TILES_N % 2 * 2;
            float run[RUN] = {row[0], row[1], row[4], row[5]};
            if constexpr (!TileB::K_MAJOR) trade_pairs(run, row, row + 4, bit(1), 2);
            emit(r, run);
        }
    }
};
