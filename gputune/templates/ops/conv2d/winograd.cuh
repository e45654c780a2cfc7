// The transforms of Winograd's F(TILE x TILE, 3 x 3), and the launch that applies the weights' once.
#include "cores/epilogue.cuh"
#include "windows.cuh"

constexpr int PATCH = TILE + 2;
constexpr index_t TILES_H = ceil_div(OUT_H, TILE), TILES_W = ceil_div(OUT_W, TILE);
static_assert(TILE == 2 || TILE == 4, "the transforms are those of F(2, 3) and F(4, 3)");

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

// Turn the products that read(point) gives into the outputs from (h, w) on.
template <class Read>
DEVICE void finish_tile(const Epilogue& epilogue, index_t image, index_t filter, index_t h, index_t w, Read read) {
    constexpr int RUN = CHANNELS_LAST ? 1 : OUT_W % TILE == 0 ? TILE : OUT_W % 2 == 0 ? 2 : 1;
    const auto offset_of = [&](int i, int j) { return output_offset(image, filter, (h + i) * OUT_W + w + j); };
    const auto exists = [&](int i, int j) { return h + i < OUT_H && w + j < OUT_W; };
    Addends<RUN, false> addends[TILE][TILE / RUN];
    UNROLL for (int i = 0; i < TILE; ++i)
        UNROLL for (int j = 0; j < TILE; j += RUN)
            addends[i][j / RUN] = epilogue.read<RUN, false>(offset_of(i, j), filter, exists(i, j));
    transform_square<OutputTransform>(
        [&](int i, int j) { return read(i * PATCH + j); },
        [&](int i, const float* row) {
            UNROLL for (int j = 0; j < TILE; j += RUN)
                epilogue.write(offset_of(i, j), row + j, addends[i][j / RUN], exists(i, j));
        });
}

// Into [point][channel][filter].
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
