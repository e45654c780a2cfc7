// Where the elements of a convolution or a pooling lie, in either layout.
#include "cores/common.cuh"

constexpr index_t TAPS = WINDOW_H * WINDOW_W;
constexpr index_t GROUP_CHANNELS = CHANNELS / CONV_GROUPS, GROUP_FILTERS = FILTERS / CONV_GROUPS;

DEVICE index_t input_offset(index_t image, index_t channel, index_t h, index_t w) {
#if TURNS
    return ((image * IN_H + h) * IN_W + w) * CHANNELS + channel;
#else
    return CHANNELS_LAST ? ((image * IN_H + h) * IN_W + w) * CHANNELS + channel
                         : ((image * CHANNELS + channel) * IN_H + h) * IN_W + w;
#endif
}

// `pixel` counts within one image.
DEVICE index_t output_offset(index_t image, index_t filter, index_t pixel) {
    return CHANNELS_LAST ? (image * (OUT_H * OUT_W) + pixel) * FILTERS + filter
                         : (image * FILTERS + filter) * (OUT_H * OUT_W) + pixel;
}

// `channel` counts within the filter's group.
DEVICE index_t weight_offset(index_t filter, index_t channel, index_t tap) {
    return CHANNELS_LAST ? (tap * GROUP_CHANNELS + channel) * FILTERS + filter
                         : (filter * GROUP_CHANNELS + channel) * TAPS + tap;
}

DEVICE bool in_image(index_t h, index_t w) { return within(h, IN_H) && within(w, IN_W); }

#if IMAGE_VARIES
// The same for NHWC images whose size is only known at launch.
#define IMAGE_NOW Image{IN_H_NOW, IN_W_NOW, OUT_H_NOW, OUT_W_NOW}
struct Image {
    index_t in_h, in_w, out_h, out_w;

    DEVICE index_t offset(index_t image, index_t channel, index_t h, index_t w) const {
        return ((image * in_h + h) * in_w + w) * CHANNELS + channel;
    }
    DEVICE bool has(index_t h, index_t w) const { return within(h, in_h) && within(w, in_w); }
    static DEVICE index_t pop(index_t& index, index_t radix) {
        const index_t digit = uindex_t(index) % uindex_t(radix);
        index = uindex_t(index) / uindex_t(radix);
        return digit;
    }
};

struct Window {
    Image image;
    index_t offset, h, w;

    static DEVICE Window at(const Image& image, index_t pixel, index_t channel) {
        const index_t w = Image::pop(pixel, image.out_w) * STRIDE_W - PAD_LEFT;
        const index_t h = Image::pop(pixel, image.out_h) * STRIDE_H - PAD_TOP;
        return {image, image.offset(pixel, channel, h, w), h, w};
    }
    DEVICE index_t tap_offset(index_t channel, index_t r, index_t s) const {
        return offset + image.offset(0, channel, r * DILATION_H, s * DILATION_W);
    }
    DEVICE bool has_tap(index_t r, index_t s) const { return !PADDED || image.has(h + r * DILATION_H, w + s * DILATION_W); }
};
#else
// The input under one output pixel, from its top left corner, which may lie in the padding.
struct Window {
    index_t offset, h, w;

    // `pixel` counts through the whole batch.
    static DEVICE Window at(index_t pixel, index_t channel) {
        const index_t w = pop_digit<OUT_W>(pixel) * STRIDE_W - PAD_LEFT;
        const index_t h = pop_digit<OUT_H>(pixel) * STRIDE_H - PAD_TOP;
        return {input_offset(pixel, channel, h, w), h, w};
    }

    DEVICE index_t tap_offset(index_t channel, index_t r, index_t s) const {
        return offset + input_offset(0, channel, r * DILATION_H, s * DILATION_W);
    }

    DEVICE bool has_tap(index_t r, index_t s) const {
        return !PADDED || in_image(h + r * DILATION_H, w + s * DILATION_W);
    }
};
#endif
