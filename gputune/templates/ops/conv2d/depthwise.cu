// Depthwise convolution. A thread computes TILE_H x TILE_W pixels of VEC channels,
// and loads each input that their windows share only once.
#include "cores/epilogue.cuh"
#include "windows.cuh"

constexpr index_t TILES_H = ceil_div(OUT_H, TILE_H), TILES_W = ceil_div(OUT_W, TILE_W);
constexpr int PATCH_H = (TILE_H - 1) * STRIDE_H + (WINDOW_H - 1) * DILATION_H + 1;
constexpr int PATCH_W = (TILE_W - 1) * STRIDE_W + (WINDOW_W - 1) * DILATION_W + 1;
static_assert(GROUP_CHANNELS == 1, "each filter reads one channel");
static_assert(VEC == 1 || (CHANNELS_LAST && GROUP_FILTERS == 1 && CHANNELS % VEC == 0), "vectors run along channels");

// The tap through which output `out` of a tile sees input `at` of its patch, or -1.
DEVICE constexpr int tap_at(int at, int out, int stride, int dilation, int taps) {
    const int distance = at - out * stride;
    return distance >= 0 && distance % dilation == 0 && distance / dilation < taps ? distance / dilation : -1;
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
ENTRY()(const scalar_t* __restrict__ x, const scalar_t* __restrict__ w, EPILOGUE_PARAMS SIZE_PARAMS) {
    using Vector = Vec<scalar_t, VEC>;
    // Neighbouring threads take neighbours in memory.
    index_t image = global_thread_idx<THREADS>();
    index_t filter = CHANNELS_LAST ? pop_digit<FILTERS / VEC>(image) * VEC : 0;
#if IMAGE_VARIES
    // These take the place of the constants, and of the functions that use them.
    const Image now = IMAGE_NOW;
    const index_t OUT_H = now.out_h, OUT_W = now.out_w;
    const auto input_offset = [&](index_t n, index_t channel, index_t h, index_t w) { return now.offset(n, channel, h, w); };
    const auto output_offset = [&](index_t n, index_t f, index_t pixel) { return (n * OUT_H * OUT_W + pixel) * FILTERS + f; };
    const auto in_image = [&](index_t h, index_t w) { return now.has(h, w); };
    const index_t out_w = Image::pop(image, ceil_div(OUT_W, TILE_W)) * TILE_W;
    const index_t out_h = Image::pop(image, ceil_div(OUT_H, TILE_H)) * TILE_H;
#else
    const index_t out_w = pop_digit<TILES_W>(image) * TILE_W, out_h = pop_digit<TILES_H>(image) * TILE_H;
#endif
    if (!CHANNELS_LAST) filter = pop_digit<FILTERS>(image);
    if (image >= BATCH_NOW) return;

    Vector weights[TAPS];
    UNROLL for (int tap = 0; tap < TAPS; ++tap) weights[tap] = load<Vector>(w + weight_offset(filter, 0, tap));

    const auto offset_of = [&](int i, int j) { return output_offset(image, filter, (out_h + i) * OUT_W + out_w + j); };
    const auto exists = [&](int i, int j) { return out_h + i < OUT_H && out_w + j < OUT_W; };
    Addends<VEC, true> addends[TILE_H][TILE_W];
    UNROLL for (int i = 0; i < TILE_H; ++i)
        UNROLL for (int j = 0; j < TILE_W; ++j) addends[i][j] = EPILOGUE.read<VEC, true>(offset_of(i, j), filter, exists(i, j));

    const index_t top = out_h * STRIDE_H - PAD_TOP, left = out_w * STRIDE_W - PAD_LEFT;
    const index_t corner = input_offset(image, uindex_t(filter) / GROUP_FILTERS, top, left);
    float sums[TILE_H][TILE_W][VEC] = {};
    UNROLL for (int h = 0; h < PATCH_H; ++h) {
        // Inputs that no tap uses are dead code.
        Vector inputs[PATCH_W];
        UNROLL for (int at = 0; at < PATCH_W; ++at)
            inputs[at] = load<Vector>(x + corner + input_offset(0, 0, h, at), in_image(top + h, left + at));
        UNROLL for (int i = 0; i < TILE_H; ++i) {
            const int r = tap_at(h, i, STRIDE_H, DILATION_H, WINDOW_H);
            if (r < 0) continue;
            UNROLL for (int j = 0; j < TILE_W; ++j)
                UNROLL for (int s = 0; s < WINDOW_W; ++s) {
                    const Vector &input = inputs[j * STRIDE_W + s * DILATION_W], &weight = weights[r * WINDOW_W + s];
                    UNROLL for (int v = 0; v < VEC; ++v) sums[i][j][v] += input.get(v) * weight.get(v);
                }
        }
    }

    UNROLL for (int i = 0; i < TILE_H; ++i)
        UNROLL for (int j = 0; j < TILE_W; ++j) EPILOGUE.write(offset_of(i, j), sums[i][j], addends[i][j], exists(i, j));
}
