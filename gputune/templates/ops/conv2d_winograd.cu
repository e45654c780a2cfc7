// Winograd's F(TILE x TILE, 3 x 3): transform the weights (once) and the input patches, multiply them as
// GROUPS = PATCH² independent matrices on the main loop, and transform the products back.
// The matrices keep the image's layout: [tile][channel] for NHWC, [channel][tile] for NCHW.
#include "cores/epilogue.cuh"
#include "windows.cuh"
#include "cores/main_loop.cuh"

constexpr int PATCH = TILE + 2;
constexpr index_t TILES_H = ceil_div(OUT_H, TILE), TILES_W = ceil_div(OUT_W, TILE);
constexpr index_t TILES = CHANNELS_LAST ? M : N;  // rounded up, so that rows of tiles can be read as vectors
static_assert(TILE == 2 || TILE == 4, "the transforms are those of F(2, 3) and F(4, 3)");
static_assert(GROUPS == PATCH * PATCH && K == CHANNELS && SPLIT_K == 1, "one whole product for each point");

// The three transforms along one axis, for the points 0, ±1, (±2,) and infinity.
struct WeightTransform {
    static constexpr int IN = 3, OUT = PATCH;
    static DEVICE void apply(const float* g, float* u) {
        if constexpr (TILE == 2) {
            u[0] = g[0];
            u[1] = 0.5f * (g[0] + g[2] + g[1]);
            u[2] = 0.5f * (g[0] + g[2] - g[1]);
        } else {
            u[0] = 0.25f * g[0];
            u[1] = (g[0] + g[2] + g[1]) / -6.0f;
            u[2] = (g[0] + g[2] - g[1]) / -6.0f;
            u[3] = (g[0] + 4.0f * g[2] + 2.0f * g[1]) / 24.0f;
            u[4] = (g[0] + 4.0f * g[2] - 2.0f * g[1]) / 24.0f;
        }
        u[PATCH - 1] = g[2];
    }
};

struct InputTransform {
    static constexpr int IN = PATCH, OUT = PATCH;
    static DEVICE void apply(const float* d, float* v) {
        if constexpr (TILE == 2) {
            v[0] = d[0] - d[2];
            v[1] = d[2] + d[1];
            v[2] = d[2] - d[1];
            v[3] = d[3] - d[1];
        } else {
            const float even_1 = d[4] - 4.0f * d[2], odd_1 = d[3] - 4.0f * d[1];
            const float even_2 = d[4] - d[2], odd_2 = 2.0f * (d[3] - d[1]);
            v[0] = 4.0f * d[0] - 5.0f * d[2] + d[4];
            v[1] = even_1 + odd_1;
            v[2] = even_1 - odd_1;
            v[3] = even_2 + odd_2;
            v[4] = even_2 - odd_2;
            v[5] = 4.0f * d[1] - 5.0f * d[3] + d[5];
        }
    }
};

struct OutputTransform {
    static constexpr int IN = PATCH, OUT = TILE;
    static DEVICE void apply(const float* p, float* o) {
        const float even_1 = p[1] + p[2], odd_1 = p[1] - p[2];
        if constexpr (TILE == 2) {
            o[0] = p[0] + even_1;
            o[1] = odd_1 + p[3];
        } else {
            const float even_2 = p[3] + p[4], odd_2 = p[3] - p[4];
            o[0] = p[0] + even_1 + even_2;
            o[1] = odd_1 + 2.0f * odd_2;
            o[2] = even_1 + 4.0f * even_2;
            o[3] = odd_1 + 8.0f * odd_2 + p[5];
        }
    }
};

// Transform the square that read(i, j) gives along both axes, and pass each row of the result to write(i, row).
template <class Transform, class Read, class Write>
DEVICE void transform_square(Read read, Write write) {
    float columns[Transform::IN][Transform::OUT], line[Transform::IN], row[Transform::OUT];
    UNROLL for (int j = 0; j < Transform::IN; ++j) {
        UNROLL for (int i = 0; i < Transform::IN; ++i) line[i] = read(i, j);
        Transform::apply(line, columns[j]);
    }
    UNROLL for (int i = 0; i < Transform::OUT; ++i) {
        UNROLL for (int j = 0; j < Transform::IN; ++j) line[j] = columns[j][i];
        Transform::apply(line, row);
        write(i, row);
    }
}

// The tile and the channel (or filter) of element `index` of one point's matrix.
template <index_t PLANES>
struct TileAt {
    index_t plane, image, h, w;
    DEVICE TileAt(index_t index) {
        const index_t inner = pop_digit<CHANNELS_LAST ? PLANES : TILES>(index);
        plane = CHANNELS_LAST ? inner : index;
        image = CHANNELS_LAST ? index : inner;
        w = pop_digit<TILES_W>(image) * TILE;
        h = pop_digit<TILES_H>(image) * TILE;
    }
};

extern "C" __global__ void __launch_bounds__(FLAT_THREADS)
ENTRY(_repack)(const float* __restrict__ w, float* __restrict__ packed) {
    const index_t index = global_thread_idx<FLAT_THREADS>();
    if (index >= CHANNELS * FILTERS) return;
    index_t channel = index;
    const index_t filter = pop_digit<FILTERS>(channel);
    transform_square<WeightTransform>(
        [&](int i, int j) { return load<float>(w + weight_offset(filter, channel, i * 3 + j)); },
        [&](int i, const float* row) {
            UNROLL for (int j = 0; j < PATCH; ++j)
                store(packed + (i * PATCH + j) * (CHANNELS * FILTERS) + index, row[j]);
        });
}

extern "C" __global__ void __launch_bounds__(FLAT_THREADS)
ENTRY(_input)(const float* __restrict__ x, float* __restrict__ patches) {
    const index_t index = global_thread_idx<FLAT_THREADS>();
    if (index >= TILES * CHANNELS) return;
    const TileAt<CHANNELS> tile(index);
    const index_t top = tile.h - PAD_TOP, left = tile.w - PAD_LEFT;
    const index_t corner = input_offset(tile.image, tile.plane, top, left);
    transform_square<InputTransform>(
        [&](int i, int j) {
            return load<float>(x + corner + input_offset(0, 0, i, j),
                               tile.image < BATCH && in_image(top + i, left + j));
        },
        [&](int i, const float* row) {
            UNROLL for (int j = 0; j < PATCH; ++j)
                store(patches + (i * PATCH + j) * (TILES * CHANNELS) + index, row[j]);
        });
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
ENTRY()(const float* __restrict__ a, const float* __restrict__ b, float* __restrict__ products) {
    using OperandA = Matrix<M, CHANNELS_LAST ? K : 1, CHANNELS_LAST ? 1 : M, M * K, CHANNELS_LAST, A_VEC>;
    using OperandB = Matrix<N, 1, N, N * K, false, B_VEC>;
    multiply_tile_into<OperandA, OperandB>(a, b, products);
}

extern "C" __global__ void __launch_bounds__(FLAT_THREADS)
ENTRY(_output)(const float* __restrict__ products, EPILOGUE_PARAMS) {
    constexpr int RUN = CHANNELS_LAST ? 1 : OUT_W % TILE == 0 ? TILE : OUT_W % 2 == 0 ? 2 : 1;
    const index_t index = global_thread_idx<FLAT_THREADS>();
    const TileAt<FILTERS> tile(index);
    if (index >= M * N || tile.image >= BATCH) return;
    transform_square<OutputTransform>(
        [&](int i, int j) { return load<float>(products + (i * PATCH + j) * (M * N) + index); },
        [&](int i, const float* row) {
            UNROLL for (int j = 0; j < TILE; j += RUN)
                if (tile.h + i < OUT_H && tile.w + j < OUT_W)
                    EPILOGUE.write<RUN, false>(
                        output_offset(tile.image, tile.plane, (tile.h + i) * OUT_W + tile.w + j), tile.plane, row + j);
        });
}
