// The shared-memory tile of WMMA and mma.sync: lines as they lie in global memory, padded.
#include "cores/warp.cuh"

#if SCALED
#include "cores/halves.cuh"
using stored_t = f16;
#else
using stored_t = scalar_t;
#endif

template <class Operand, int ROWS_>
struct SharedTile {
    static constexpr int ROWS = ROWS_;
    static constexpr bool K_MAJOR = Operand::K_MAJOR;
    static constexpr bool TRANSPOSES = false;
    static constexpr int MAX_LINE_THREADS = THREADS;
    static constexpr int LINE_BYTES = (K_MAJOR ? BLOCK_K : ROWS) * sizeof(stored_t);
    // Lines lie an odd number of these apart, as a read takes that much from each of several.
    static constexpr int READ_BYTES = K_MAJOR ? 16 : ROW_READ_BYTES;
    static constexpr int STRIDE = (LINE_BYTES / READ_BYTES | 1) * READ_BYTES / sizeof(stored_t);
    static constexpr int SIZE = (K_MAJOR ? ROWS : BLOCK_K) * STRIDE;

    static DEVICE int offset(int row, int k) { return K_MAJOR ? row * STRIDE + k : k * STRIDE + row; }
    static DEVICE int store_offset(int line, int at, int lines_on, int further) {
        return line * STRIDE + at + (lines_on * STRIDE + further);
    }

    // Short lines are stored several at a time. Reorder them, so that those fall in different banks.
    static DEVICE int spread(unsigned line) {
        constexpr unsigned PERIOD = 128 / READ_BYTES, TOGETHER = LINE_BYTES < 128 ? 128 / LINE_BYTES : 1;
        return line / PERIOD * PERIOD + line % TOGETHER * (PERIOD / TOGETHER) + line % PERIOD / TOGETHER;
    }
};
