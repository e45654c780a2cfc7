// Direct convolution of an image with a few channels, whose depth is too short and ragged for the main loop.
// A block keeps the weights of THREAD_FILTERS filters in shared memory, and each thread applies them to
// THREAD_PIXELS pixels, reading the image through L1.
#include "cores/epilogue.cuh"
#include "windows.cuh"

constexpr int DEPTH = TAPS * CHANNELS;
static_assert(CONV_GROUPS == 1, "every filter reads every channel");
static_assert(THREAD_FILTERS % 4 == 0, "weights are read four at a time");

extern "C" __global__ void __launch_bounds__(THREADS)
ENTRY()(const scalar_t* __restrict__ x, const scalar_t* __restrict__ w, EPILOGUE_PARAMS SIZE_PARAMS) {
    index_t pixel_block = blockIdx.x;
    const index_t first_filter = pop_digit<ceil_div(FILTERS, THREAD_FILTERS)>(pixel_block) * THREAD_FILTERS;
    const index_t first_pixel = pixel_block * (THREADS * THREAD_PIXELS) + index_t(threadIdx.x);

    // Stage the weights as [tap][channel][filter].
    float* smem_w = reinterpret_cast<float*>(dynamic_shared());
    for (int i = threadIdx.x; i < DEPTH * THREAD_FILTERS; i += THREADS) {
        index_t tap = i;
        const index_t filter = first_filter + pop_digit<THREAD_FILTERS>(tap), channel = pop_digit<CHANNELS>(tap);
        store(smem_w + i, load_float(w + weight_offset(filter, channel, tap), filter < FILTERS));
    }
    __syncthreads();

    Window windows[THREAD_PIXELS];
    UNROLL for (int p = 0; p < THREAD_PIXELS; ++p)
        windows[p] = Window::at(smaller(first_pixel + p * THREADS, BATCH_NOW * (OUT_H * OUT_W) - 1), 0);

    float sums[THREAD_PIXELS][THREAD_FILTERS] = {};
    _Pragma("unroll 1") for (int r = 0; r < WINDOW_H; ++r)
        UNROLL for (int s = 0; s < WINDOW_W; ++s)
            UNROLL for (int channel = 0; channel < CHANNELS; ++channel) {
                float inputs[THREAD_PIXELS];
                UNROLL for (int p = 0; p < THREAD_PIXELS; ++p)
                    inputs[p] = load_float(x + windows[p].tap_offset(channel, r, s), windows[p].has_tap(r, s));
                const float* tap_weights = smem_w + ((r * WINDOW_W + s) * CHANNELS + channel) * THREAD_FILTERS;
                UNROLL for (int f = 0; f < THREAD_FILTERS; f += 4) {
                    const auto weights = load<Vec<float, 4>>(tap_weights + f);
                    UNROLL for (int p = 0; p < THREAD_PIXELS; ++p)
                        UNROLL for (int i = 0; i < 4; ++i) sums[p][f + i] += inputs[p] * weights.get(i);
                }
            }

    UNROLL for (int p = 0; p < THREAD_PIXELS; ++p) {
        index_t image = first_pixel + p * THREADS;
        const index_t pixel = pop_digit<OUT_H * OUT_W>(image);
        const auto offset_of = [&](int f) { return output_offset(image, first_filter + f, pixel); };
        const auto exists = [&](int f) { return image < BATCH_NOW && first_filter + f < FILTERS; };
        Addends<WRITE_VEC, true> addends[THREAD_FILTERS / WRITE_VEC];
        UNROLL for (int f = 0; f < THREAD_FILTERS; f += WRITE_VEC)
            addends[f / WRITE_VEC] =
                EPILOGUE.read<WRITE_VEC, true>(offset_of(f), smaller(first_filter + f, FILTERS - WRITE_VEC), exists(f));
        UNROLL for (int f = 0; f < THREAD_FILTERS; f += WRITE_VEC)
            EPILOGUE.write(offset_of(f), &sums[p][f], addends[f / WRITE_VEC], exists(f));
    }
}
