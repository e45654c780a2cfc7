// Attention on the float32 units. A warp is 4 teams of 8 lanes; a team shares its queries, and divides first the keys
// and then the values' columns. The weights cross a team through shared memory, four in a read.
#include "ops/attention/tiles.cuh"

struct Core {
    static constexpr int ROWS = WARP_M / 4, SCORES = BLOCK_N / 8, SUMS = DEPTH / 8;
    static constexpr int KEY_RUN = 1, SUM_RUN = 4, ROW_LANES = 7;
    static constexpr int WEIGHT_LINE = BLOCK_N + 8;
    static_assert(DEPTH % 32 == 0 && BLOCK_N % 16 == 0, "a team covers 32 columns, and weights need their padding");
    using Four = Vec<float, 4>;

    const int own_row = threadIdx.x / 32 * WARP_M + threadIdx.x % 32 / 8, own_key = threadIdx.x % 8;
    float scores[ROWS][SCORES], sums[ROWS][SUMS] = {};

    DEVICE int row(int r) const { return own_row + 4 * r; }
    static DEVICE int key(int i) { return 8 * i; }
    DEVICE float& score(int r, int i) { return scores[r][i]; }
    DEVICE float& sum(int r, int i) { return sums[r][i]; }

    DEVICE void multiply_keys() {
        UNROLL for (int r = 0; r < ROWS; ++r)
            UNROLL for (int i = 0; i < SCORES; ++i) scores[r][i] = 0.0f;
        _Pragma("unroll 2") for (int at = 0; at < HEAD_SIZE; at += 4) {
            Four queries[ROWS];
            UNROLL for (int r = 0; r < ROWS; ++r) queries[r] = load<Four>(query_tile() + row(r) * LINE + at);
            UNROLL for (int i = 0; i < SCORES; ++i) {
                const Four keys = load<Four>(key_tile() + (own_key + key(i)) * LINE + at);
                UNROLL for (int d = 0; d < 4; ++d)
                    UNROLL for (int r = 0; r < ROWS; ++r) scores[r][i] += queries[r].get(d) * keys.get(d);
            }
        }
    }

    DEVICE void multiply_values() {
        float* weight_tile = value_tile() + BLOCK_N * LINE;
        UNROLL for (int r = 0; r < ROWS; ++r)
            UNROLL for (int i = 0; i < SCORES; ++i)
                store(weight_tile + row(r) * WEIGHT_LINE + own_key + key(i), scores[r][i]);
        __syncwarp();  // the team's weights are in
        _Pragma("unroll 2") for (int first = 0; first < BLOCK_N; first += 4) {
            Four weights[ROWS];
            UNROLL for (int r = 0; r < ROWS; ++r) weights[r] = load<Four>(weight_tile + row(r) * WEIGHT_LINE + first);
            UNROLL for (int n = 0; n < 4; ++n)
                UNROLL for (int at = 0; at < SUMS; at += 4) {
                    const Four values = load<Four>(value_tile() + (first + n) * LINE + column(at));
                    UNROLL for (int r = 0; r < ROWS; ++r)
                        UNROLL for (int i = 0; i < 4; ++i) sums[r][at + i] += weights[r].get(n) * values.get(i);
                }
        }
    }

    DEVICE int column(int at) const { return 8 * at + 4 * own_key; }

    template <class Emit>
    DEVICE void drain(int r, Emit emit) {
        UNROLL for (int at = 0; at < SUMS; at += 4) {
            const float run[4] = {sums[r][at], sums[r][at + 1], sums[r][at + 2], sums[r][at + 3]};
            emit(column(at), run);
        }
    }
};

#include "ops/attention/loop.cuh"
