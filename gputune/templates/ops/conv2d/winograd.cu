// Winograd's F(TILE x TILE, 3 x 3): transform the weights (once) and the input patches, multiply them as
// GROUPS = PATCH² independent matrices on the main loop, and transform the products back.
// The matrices keep the image's layout: [tile][channel] for NHWC, [channel][tile] for NCHW.
#include "ops/conv2d/winograd.cuh"
#include "cores/main_loop.cuh"

constexpr index_t TILES = CHANNELS_LAST ? M : N;  // rounded up, so that rows of tiles can be read as vectors
static_assert(GROUPS == PATCH * PATCH && K == CHANNELS && SPLIT_K * SPLIT_WARPS == 1, "one whole product for each point");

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

// A thread's element. The matrices are laid out for the highest batch, so in NCHW a lower one leaves gaps.
DEVICE index_t element_of(uindex_t thread, uindex_t columns) {
    return !CHANNELS_LAST && N_VARIES ? thread / columns * TILES + thread % columns : thread;
}

extern "C" __global__ void __launch_bounds__(FLAT_THREADS)
ENTRY(_input)(const float* __restrict__ x, float* __restrict__ patches SIZE_PARAMS) {
    const index_t thread = global_thread_idx<FLAT_THREADS>(), index = element_of(thread, N_NOW);
    if (thread >= (CHANNELS_LAST ? M_NOW : N_NOW) * CHANNELS) return;
    const TileAt<CHANNELS> tile(index);
    const index_t top = tile.h - PAD_TOP, left = tile.w - PAD_LEFT;
    const index_t corner = input_offset(tile.image, tile.plane, top, left);
    transform_square<InputTransform>(
        [&](int i, int j) {
            return load<float>(x + corner + input_offset(0, 0, i, j),
                               tile.image < BATCH_NOW && in_image(top + i, left + j));
        },
        [&](int i, const float* row) {
            UNROLL for (int j = 0; j < PATCH; ++j)
                store(patches + (i * PATCH + j) * (TILES * CHANNELS) + index, row[j]);
        });
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
ENTRY()(const float* __restrict__ a, const float* __restrict__ b, float* __restrict__ products SIZE_PARAMS) {
    using OperandA = Matrix<M, CHANNELS_LAST ? K : 1, CHANNELS_LAST ? 1 : M, M * K, CHANNELS_LAST, A_VEC>;
    using OperandB = Matrix<N, 1, N, N * K, false, B_VEC>;
    const BlockCorner corner = block_corner(M_NOW, N_NOW);
    Pipeline<OperandA, OperandB> pipeline(a, b, corner);
    pipeline.start();
    pipeline.run();
    pipeline.core.drain([&](int r, const float* sums) {
        const Spot at = pipeline.core.spot(r);
        UNROLL for (int i = 0; i < run_of(THREAD_N); i += WRITE_VEC) {
            const index_t m = corner.m + at.m, n = corner.n + at.n + i;
            Vec<float, WRITE_VEC> run;
            UNROLL for (int v = 0; v < WRITE_VEC; ++v) run.set(v, sums[i + v]);
            store(products + (corner.group * M + m) * N + n, run, (M % BLOCK_M == 0 || m < M) && (N % BLOCK_N == 0 || n < N));
        }
    });
}

extern "C" __global__ void __launch_bounds__(FLAT_THREADS)
ENTRY(_output)(const float* __restrict__ products, EPILOGUE_PARAMS SIZE_PARAMS) {
    const index_t thread = global_thread_idx<FLAT_THREADS>(), index = element_of(thread, N_NOW);
    const TileAt<FILTERS> tile(index);
    if (thread >= M_NOW * N_NOW || tile.image >= BATCH_NOW) return;
    finish_tile(EPILOGUE, tile.image, tile.plane, tile.h, tile.w,
                [&](int point) { return load<float>(products + point * (M * N) + index); });
}
