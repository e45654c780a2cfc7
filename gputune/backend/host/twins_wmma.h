// Host twins of templates/cores/hardware_wmma.cuh. They are part of twins.h.
#pragma once

namespace gputune {

// Where element `i` of a lane's WMMA fragment lies in its tile, as row * 16 + column.
// The hardware promises no order, so this is a shuffled one that nothing can rely on.
inline int wmma_position(int lane, int i) { return ((lane * 8 + i) * 77 + 31) % 256; }

inline void check_wmma(const void* tile, int stride_bytes, int row_bytes) {
    if (stride_bytes % 16) runtime->fail("a WMMA stride must be a multiple of 16 bytes, not", stride_bytes);
    check_shared(tile, 15 * stride_bytes + row_bytes, 32);
}

// The twin keeps one float in each register, and in its lowest bit the layout that was loaded.
inline void wmma_load(unsigned (&f)[8], const void* tile, int stride, bool k_major) {
    check_wmma(tile, 2 * stride, 32);
    struct Arguments { unsigned* f; const unsigned short* tile; int stride; bool k_major; };
    Arguments own = {f, static_cast<const unsigned short*>(tile), stride, k_major};
    runtime->warp_operation([](void* const* lanes) {
        for (int lane = 0; lane < 32; ++lane) {
            const auto& it = of_lane<Arguments>(lanes, lane);
            if (it.tile != of_lane<Arguments>(lanes, 0).tile) runtime->fail("a WMMA pointer differs in lane", lane);
            for (int i = 0; i < 8; ++i) {
                const int row = wmma_position(lane, i) / 16, k = wmma_position(lane, i) % 16;
                const float value = half_to_float(it.tile[it.k_major ? row * it.stride + k : k * it.stride + row]);
                it.f[i] = __builtin_bit_cast(unsigned, value) | it.k_major;
            }
        }
    }, &own);
}

struct WmmaArguments { float* c; const unsigned *a, *b; };

inline void wmma_multiply_warp(void* const* lanes) {
    float a[16][16], b[16][16], sums[16][16];
    for (int lane = 0; lane < 32; ++lane)
        for (int i = 0; i < 8; ++i) {
            const auto& it = of_lane<WmmaArguments>(lanes, lane);
            const int row = wmma_position(lane, i) / 16, k = wmma_position(lane, i) % 16;
            a[row][k] = __builtin_bit_cast(float, it.a[i] & ~1u);
            b[k][row] = __builtin_bit_cast(float, it.b[i] & ~1u);
            sums[row][k] = it.c[i];
        }
    runtime->tensor_sums(sums[0], a[0], b[0], 16, 16, 16, TensorType::f16, runtime->capability);
    for (int lane = 0; lane < 32; ++lane)
        for (int i = 0; i < 8; ++i)
            of_lane<WmmaArguments>(lanes, lane).c[i] = sums[wmma_position(lane, i) / 16][wmma_position(lane, i) % 16];
}

}  // namespace gputune

template <bool K_MAJOR>
inline void wmma_load_a(unsigned (&f)[8], const void* tile, int stride) {
    gputune::wmma_load(f, tile, stride, K_MAJOR);
}

template <bool K_MAJOR>
inline void wmma_load_b(unsigned (&f)[8], const void* tile, int stride) {
    gputune::wmma_load(f, tile, stride, K_MAJOR);
}

template <bool A_K_MAJOR, bool B_K_MAJOR>
inline void wmma_multiply(float (&c)[8], const unsigned (&a)[8], const unsigned (&b)[8]) {
    if ((a[0] & 1) != A_K_MAJOR || (b[0] & 1) != B_K_MAJOR)
        gputune::runtime->fail("a WMMA fragment was loaded in another layout, in lane", gputune::lane());
    gputune::WmmaArguments own = {c, a, b};
    gputune::runtime->warp_operation(gputune::wmma_multiply_warp, &own);
}

// Each lane writes only its own elements, so a reader that skips __syncwarp() sees stale ones.
inline void wmma_store(float* tile, const float (&c)[8], int stride) {
    gputune::check_wmma(tile, 4 * stride, 64);
    for (int i = 0; i < 8; ++i) {
        const int position = gputune::wmma_position(gputune::lane(), i);
        tile[position / 16 * stride + position % 16] = c[i];
    }
}

inline void wmma_store_transposed(float* tile, const float (&c)[8], int stride) {
    gputune::check_wmma(tile, 4 * stride, 64);
    for (int i = 0; i < 8; ++i) {
        const int position = gputune::wmma_position(gputune::lane(), i);
        tile[position % 16 * stride + position / 16] = c[i];
    }
}
