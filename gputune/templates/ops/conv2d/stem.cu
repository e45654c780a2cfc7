// A first layer on tensor cores. A block stages the patch under TILE_H x 16 output pixels once, with each pixel's
// channels padded to LANES. One row of a window is then BLOCK_K neighbours in shared memory, which the core reads in place.
#include "windows.cuh"
#include CORE_HEADER
#include "cores/writer.cuh"

constexpr int TILE_W = 16, BLOCK_PIXELS = TILE_H * TILE_W, ROW_TAPS = BLOCK_K / LANES;
constexpr int PATCH_H = (TILE_H - 1) * STRIDE_H + WINDOW_H, PATCH_W = (TILE_W - 1) * STRIDE_W + ROW_TAPS;
constexpr int WEIGHT_LINE = WINDOW_H * BLOCK_K + 8;  // an odd number of 16 bytes
static_assert(CHANNELS <= LANES && STRIDE_W * LANES % 8 == 0, "each window must start at a multiple of 16 bytes");
static_assert(2 * (BLOCK_FILTERS * WEIGHT_LINE + PATCH_H * PATCH_W * LANES) <= SHARED_BYTES, "the launch must cover both");

template <bool IS_PATCH>
struct Tile {
    static constexpr bool K_MAJOR = true;
    static DEVICE int offset(unsigned row, int k) {
        return k + (IS_PATCH ? (row / TILE_W * STRIDE_H * PATCH_W + row % TILE_W * STRIDE_W) * LANES : row * WEIGHT_LINE);
    }
    static DEVICE int moved(int from, int row, int k) { return from + offset(row, k); }
};

// Pixels are counted tile by tile, those past the image's edges included.
struct Pixel {
    index_t image, h, w;
    DEVICE Pixel(index_t index) : image(index) {
        w = pop_digit<TILE_W>(image), h = pop_digit<TILE_H>(image);
        w += pop_digit<ceil_div(OUT_W, TILE_W)>(image) * TILE_W, h += pop_digit<ceil_div(OUT_H, TILE_H)>(image) * TILE_H;
    }
};

struct Output {
    static constexpr index_t CHANNELS = FILTERS;
    static constexpr bool ALONG_CHANNELS = CHANNELS_LAST;

    static DEVICE Place place(index_t, index_t m, index_t n) {
        const Pixel at(CHANNELS_LAST ? m : n);
        const index_t filter = CHANNELS_LAST ? n : m;
        const bool exists = (OUT_H % TILE_H == 0 || at.h < OUT_H) && (OUT_W % TILE_W == 0 || at.w < OUT_W);
        return {output_offset(at.image, filter, at.h * OUT_W + at.w), filter, exists};
    }
};

// Into the very layout of shared memory, with zeros for what is padded.
extern "C" __global__ void __launch_bounds__(FLAT_THREADS)
ENTRY(_repack)(const scalar_t* __restrict__ w, scalar_t* __restrict__ packed) {
    const index_t index = global_thread_idx<FLAT_THREADS>();
    if (index >= ceil_div(FILTERS, BLOCK_FILTERS) * BLOCK_FILTERS * WEIGHT_LINE) return;
    index_t filter = index, r = pop_digit<WEIGHT_LINE>(filter);
    const index_t channel = pop_digit<LANES>(r), s = pop_digit<ROW_TAPS>(r);
    const bool exists = filter < FILTERS && r < WINDOW_H && s < WINDOW_W && channel < CHANNELS;
    store(packed + index, load<Vec<scalar_t, 1>>(w + weight_offset(filter, channel, r * WINDOW_W + s), exists));
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
ENTRY()(const scalar_t* __restrict__ x, const scalar_t* __restrict__ packed, EPILOGUE_PARAMS SIZE_PARAMS) {
    using WarpCore = Core<Tile<CHANNELS_LAST>, Tile<!CHANNELS_LAST>>;
    using Piece = Vec<scalar_t, 8>;
    index_t tile = blockIdx.x;
    const index_t first_filter = pop_digit<ceil_div(FILTERS, BLOCK_FILTERS)>(tile) * BLOCK_FILTERS;
    const index_t first_pixel = tile * BLOCK_PIXELS;
    scalar_t* smem_w = reinterpret_cast<scalar_t*>(dynamic_shared());
    scalar_t* smem_x = smem_w + BLOCK_FILTERS * WEIGHT_LINE;

    // Issue every load before the first store.
    constexpr int PIECES = BLOCK_FILTERS * WEIGHT_LINE / 8, PIXELS = PATCH_H * PATCH_W;
    Piece weights[ceil_div(PIECES, THREADS)];
    Vec<scalar_t, 1> inputs[ceil_div(PIXELS, THREADS)][CHANNELS];
    const Pixel corner(first_pixel);
    UNROLL for (int i = 0; i * THREADS < PIXELS; ++i) {
        const unsigned at = i * THREADS + threadIdx.x;
        const index_t h = corner.h * STRIDE_H - PAD_TOP + int(at / PATCH_W);
        const index_t w = corner.w * STRIDE_W - PAD_LEFT + int(at % PATCH_W);
        UNROLL for (int c = 0; c < CHANNELS; ++c)
            inputs[i][c] = load<Vec<scalar_t, 1>>(x + input_offset(corner.image, c, h, w), at < PIXELS && in_image(h, w));
    }
    UNROLL for (int i = 0; i * THREADS < PIECES; ++i) {
        const int at = i * THREADS + threadIdx.x;
        weights[i] = load<Piece>(packed + first_filter * WEIGHT_LINE + 8 * at, at < PIECES);
    }
    UNROLL for (int i = 0; i * THREADS < PIXELS; ++i) {
        Vec<scalar_t, LANES> pixel = {};
        UNROLL for (int c = 0; c < CHANNELS; ++c) pixel.pairs[c / 2] |= unsigned(inputs[i][c].bits) << c % 2 * 16;
        store(smem_x + (i * THREADS + threadIdx.x) * LANES, pixel, i * THREADS + threadIdx.x < PIXELS);
    }
    UNROLL for (int i = 0; i * THREADS < PIECES; ++i)
        store(smem_w + 8 * (i * THREADS + threadIdx.x), weights[i], i * THREADS + threadIdx.x < PIECES);

    WarpCore core(Warp{});
    Writer<Output, WarpCore> writer(
        core, {0, CHANNELS_LAST ? first_pixel : first_filter, CHANNELS_LAST ? first_filter : first_pixel}, EPILOGUE);
    if (READS_EARLY) writer.read_batch(0);
    __syncthreads();  // the patch and the weights are whole

    _Pragma("unroll 1") for (int r = 0; r < WINDOW_H; ++r, smem_x += PATCH_W * LANES, smem_w += BLOCK_K)
        UNROLL for (int k = 0; k < WINDOW_W * LANES; k += WarpCore::STEP_K) {
            WarpCore::Fragment fragment;
            core.read(fragment, CHANNELS_LAST ? smem_x : smem_w, CHANNELS_LAST ? smem_w : smem_x, k);
            // The pixels past a window's end have weights of zero, which is not enough if one is infinite.
            UNROLL for (int tile = 0; tile < WARP_PIXELS / 16; ++tile)
                UNROLL for (int word = 0; word < 4; ++word)
                    if (k + core.depth_of(word) >= WINDOW_W * LANES)
                        (CHANNELS_LAST ? fragment.a[tile] : fragment.b[tile])[word] = 0;
            core.multiply(fragment);
        }
    if (!READS_EARLY) writer.read_batch(0);
    writer.write();
}
