// The shared-memory tile of the tensor cores: lines as they lie in global memory, padded by 16 bytes.
#include "cores/common.cuh"

template <class Operand, int ROWS_>
struct SharedTile {
    static constexpr int ROWS = ROWS_;
    static constexpr bool K_MAJOR = Operand::K_MAJOR;
    static constexpr bool TRANSPOSES = false;
    static constexpr int MAX_LINE_THREADS = THREADS;
    static constexpr int LINE = K_MAJOR ? BLOCK_K : ROWS;
    static constexpr int STRIDE = LINE + 8;
    static constexpr int SIZE = (K_MAJOR ? ROWS : BLOCK_K) * STRIDE;
    static_assert(ROWS % 16 == 0 && BLOCK_K % 16 == 0, "tensor cores work on 16 x 16 tiles");

    static DEVICE int line_offset(int line, int at) { return line * STRIDE + at; }
    static DEVICE int offset(int row, int k) { return K_MAJOR ? line_offset(row, k) : line_offset(k, row); }

    // Short lines are stored several at a time. Reorder each eight, so that those fall in different banks.
    static DEVICE int spread(unsigned line) {
        constexpr unsigned TOGETHER = LINE < 64 ? 64 / LINE : 1;
        return line / 8 * 8 + line % TOGETHER * (8 / TOGETHER) + line % 8 / TOGETHER;
    }
};
