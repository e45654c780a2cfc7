// Conv2d as an implicit GEMM: the loader reads each pixel's window straight from the image.
// N runs along the output's contiguous axis: filters for NHWC, pixels for NCHW.
#include "windows.cuh"
#include "cores/main_loop.cuh"

// The depth follows the weights: tap by tap for HWIO, channel by channel for OIHW. REPACK turns OIHW into HWIO.
constexpr bool HWIO = CHANNELS_LAST || REPACK;

template <int VEC_>
struct Windows {
    static constexpr index_t ROWS = BATCH * OUT_H * OUT_W;
    static constexpr bool K_MAJOR = CHANNELS_LAST || TURNS;
    static constexpr int VEC = VEC_;
    using Row = Window;

#if IMAGE_VARIES
    static DEVICE Row row(Group group, index_t pixel) { return Window::at(group.image, pixel, group * GROUP_CHANNELS); }
#else
    static DEVICE Row row(index_t group, index_t pixel) { return Window::at(pixel, group * GROUP_CHANNELS); }
#endif
    static DEVICE index_t line(index_t, index_t pixel) { return uindex_t(pixel) / (OUT_H * OUT_W); }

    static DEVICE Element locate(const Window& window, index_t tile, int k) {
        index_t tap, channel;
        if constexpr (HWIO && GROUP_CHANNELS % BLOCK_K == 0) {
            // A tile lies within one tap, so its loads share the division and the padding test.
            tap = tile;
            channel = pop_digit<GROUP_CHANNELS / BLOCK_K>(tap) * BLOCK_K + k;
        } else if constexpr (HWIO) {
            tap = tile * BLOCK_K + k;
            channel = pop_digit<GROUP_CHANNELS>(tap);
        } else {
            channel = tile * BLOCK_K + k;
            tap = pop_digit<TAPS>(channel);
        }
        if (TAPS == 1) tap = 0;
        const index_t s = pop_digit<WINDOW_W>(tap), r = tap;
        return {window.tap_offset(channel, r, s), window.has_tap(r, s)};
    }
};

template <int VEC>
using Weights = Matrix<GROUP_FILTERS, HWIO ? 1 : K, HWIO ? FILTERS : 1, GROUP_FILTERS * (HWIO ? 1 : K), !HWIO, VEC>;

#if CHANNELS_LAST
using OperandA = Windows<A_VEC>;
using OperandB = Weights<B_VEC>;
#else
using OperandA = Weights<A_VEC>;
using OperandB = Windows<B_VEC>;
#endif

struct Output {
    static constexpr index_t CHANNELS = FILTERS;
    static constexpr bool ALONG_CHANNELS = CHANNELS_LAST;

    static DEVICE Place place(index_t group, index_t m, index_t n) {
        const index_t filter = group * GROUP_FILTERS + (CHANNELS_LAST ? n : m);
        index_t image = CHANNELS_LAST ? 0 : n;
        const index_t pixel = CHANNELS_LAST ? m : pop_digit<OUT_H * OUT_W>(image);
        return {output_offset(image, filter, pixel), filter};
    }
};

#include "cores/gemm_entries.cuh"

#if REPACK
extern "C" __global__ void __launch_bounds__(FLAT_THREADS)
ENTRY(_repack)(const scalar_t* __restrict__ w, scalar_t* __restrict__ packed) {
    const index_t index = global_thread_idx<FLAT_THREADS>();
    if (index >= K * FILTERS) return;
    index_t tap = index;
    const index_t filter = pop_digit<FILTERS>(tap), channel = pop_digit<GROUP_CHANNELS>(tap);
    store(packed + index, load<Vec<scalar_t, 1>>(w + weight_offset(filter, channel, tap)));
}
#endif

#if TURNS
// An NCHW input becomes NHWC. A thread takes a sector's worth of one pixel's channels, so both sides are whole sectors.
extern "C" __global__ void __launch_bounds__(FLAT_THREADS)
ENTRY(_turn)(const scalar_t* __restrict__ x, scalar_t* __restrict__ turned SIZE_PARAMS) {
    constexpr int WIDTH = smaller<int>(TURNED_RUN, 16 / sizeof(scalar_t));
    index_t image = global_thread_idx<FLAT_THREADS>();
    const index_t pixel = pop_digit<IN_H * IN_W>(image), channel = pop_digit<CHANNELS / TURNED_RUN>(image) * TURNED_RUN;
    if (image >= BATCH_NOW) return;
    Vec<scalar_t, 1> elements[TURNED_RUN];
    UNROLL for (int i = 0; i < TURNED_RUN; ++i)
        elements[i] = load<Vec<scalar_t, 1>>(x + (image * CHANNELS + channel + i) * (IN_H * IN_W) + pixel);
    UNROLL for (int i = 0; i < TURNED_RUN; i += WIDTH) {
        Vec<scalar_t, WIDTH> run;
        UNROLL for (int v = 0; v < WIDTH; ++v) reinterpret_cast<Vec<scalar_t, 1>*>(&run)[v] = elements[i + v];
        store(turned + input_offset(image, channel + i, 0, pixel), run);
    }
}
#endif
