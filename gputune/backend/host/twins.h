// Host twins of templates/cuda/hardware.cuh. Each refuses what the hardware would refuse, or silently get wrong.
#pragma once
#include "prelude.h"

namespace gputune {

inline bool holds(Range range, Address at, int bytes) { return at >= range.begin && at + bytes <= range.end; }

inline void check_shared(const void* pointer, int bytes, int alignment) {
    if (Address(pointer) % alignment) runtime->fail("misaligned shared-memory access; bytes needed:", alignment);
    if (!holds(runtime->shared, Address(pointer), bytes))
        runtime->fail("access outside shared memory, at byte", Address(pointer) - runtime->shared.begin);
}

__attribute__((noinline)) inline void check_global(Address at, int bytes) {
    if (at % bytes) runtime->fail("misaligned vector access; bytes needed:", bytes);
    for (int i = 0; i < runtime->buffer_count; ++i)
        if (holds(runtime->buffers[i], at, bytes)) return;
    runtime->fail("out-of-bounds access; bytes:", bytes);
}

inline void access(int line, const void* pointer, int bytes, bool is_store, bool active) {
    const Address at = Address(pointer);
#ifdef GPUTUNE_TRACE
    runtime->trace(line, at, bytes, is_store, active);
#endif
    if (active && (at % bytes || !holds(runtime->shared, at, bytes))) check_global(at, bytes);
}

template <class Arguments>
Arguments& of_lane(void* const* lanes, int lane) {
    if (!lanes[lane]) runtime->fail("a tensor-core instruction needs the whole warp, but lacks lane", lane);
    return *static_cast<Arguments*>(lanes[lane]);
}

}  // namespace gputune

inline char* dynamic_shared() { return reinterpret_cast<char*>(gputune::runtime->shared.begin); }

template <class T>
inline T load(const void* from, bool active = true, int line = __builtin_LINE()) {
    gputune::access(line, from, sizeof(T), false, active);
    T value = {};
    if (active) __builtin_memcpy(&value, from, sizeof(T));
    return value;
}

template <class T>
inline void store(void* to, const T& value, bool active = true, int line = __builtin_LINE()) {
    gputune::access(line, to, sizeof(T), true, active);
    if (active) __builtin_memcpy(to, &value, sizeof(T));
}

inline float half_to_float(unsigned short bits) {
    const unsigned sign = unsigned(bits & 0x8000) << 16, magnitude = unsigned(bits & 0x7fff) << 13;
    if ((bits & 0x7c00) == 0x7c00) return __builtin_bit_cast(float, sign | 0x7f800000 | magnitude);
    if ((bits & 0x7c00) == 0) return (sign ? -0x1p-24f : 0x1p-24f) * float(bits & 0x3ff);
    return __builtin_bit_cast(float, sign | (magnitude + (112u << 23)));
}

inline unsigned short float_to_half(float value) {
    const unsigned bits = __builtin_bit_cast(unsigned, value), sign = bits >> 16 & 0x8000,
                   magnitude = bits & 0x7fffffff;
    if (magnitude > 0x7f800000) return 0x7fff;
    if (magnitude >= 0x477ff000) return sign | 0x7c00;  // 65520 and more round to infinity
    if (magnitude < 0x38800000) return sign | unsigned(__builtin_rintf(__builtin_fabsf(value) * 0x1p24f));
    return sign | (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;  // ties go to even
}

template <int BYTES>
inline void copy_async(void* to, const void* from, bool active, int line = __builtin_LINE()) {
    gputune::check_shared(to, BYTES, BYTES);
    gputune::access(line, from, BYTES, false, active);
    gputune::access(line, to, BYTES, true, true);
    gputune::runtime->start_copy(to, active ? from : nullptr, BYTES);
}

inline void commit_copies() { gputune::runtime->commit_copies(); }

template <int PENDING>
inline void wait_copies() { gputune::runtime->wait_copies(PENDING); }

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
    float a[16][16], b[16][16], sums[16][16] = {};
    for (int lane = 0; lane < 32; ++lane)
        for (int i = 0; i < 8; ++i) {
            const auto& it = of_lane<WmmaArguments>(lanes, lane);
            const int row = wmma_position(lane, i) / 16, k = wmma_position(lane, i) % 16;
            a[row][k] = __builtin_bit_cast(float, it.a[i] & ~1u);
            b[k][row] = __builtin_bit_cast(float, it.b[i] & ~1u);
        }
    for (int m = 0; m < 16; ++m)
        for (int k = 0; k < 16; ++k)
            for (int n = 0; n < 16; ++n) sums[m][n] += a[m][k] * b[k][n];
    for (int lane = 0; lane < 32; ++lane)
        for (int i = 0; i < 8; ++i)
            of_lane<WmmaArguments>(lanes, lane).c[i] += sums[wmma_position(lane, i) / 16][wmma_position(lane, i) % 16];
}

struct MmaArguments { float* c; const unsigned* a; unsigned b[2]; };

// The m16n8k16 layouts: lane = 4 * group + member, and each register holds two neighbours along k (or n, for c).
inline void mma_warp(void* const* lanes) {
    float a[16][16], b[16][8], sums[16][8] = {};
    for (int lane = 0; lane < 32; ++lane) {
        const auto& it = of_lane<MmaArguments>(lanes, lane);
        const int group = lane / 4, pair = lane % 4 * 2;
        for (int half = 0; half < 2; ++half) {
            for (int i = 0; i < 4; ++i)
                a[group + i % 2 * 8][pair + half + i / 2 * 8] = half_to_float(it.a[i] >> 16 * half);
            for (int i = 0; i < 2; ++i) b[pair + half + i * 8][group] = half_to_float(it.b[i] >> 16 * half);
        }
    }
    for (int m = 0; m < 16; ++m)
        for (int k = 0; k < 16; ++k)
            for (int n = 0; n < 8; ++n) sums[m][n] += a[m][k] * b[k][n];
    for (int lane = 0; lane < 32; ++lane)
        for (int i = 0; i < 4; ++i)
            of_lane<MmaArguments>(lanes, lane).c[i] += sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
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

template <bool TRANSPOSE>
inline void load_matrices(unsigned (&f)[4], const void* row, int line = __builtin_LINE()) {
    gputune::check_shared(row, 16, 16);
    gputune::access(line, row, 16, false, true);
    struct Arguments { unsigned* f; const unsigned short* row; } own = {f, static_cast<const unsigned short*>(row)};
    gputune::runtime->warp_operation([](void* const* lanes) {
        for (int lane = 0; lane < 32; ++lane)
            for (int matrix = 0; matrix < 4; ++matrix) {
                const auto at = [&](int half) -> unsigned {
                    const int i = lane / 4, j = lane % 4 * 2 + half;
                    return gputune::of_lane<Arguments>(lanes, 8 * matrix + (TRANSPOSE ? j : i)).row[TRANSPOSE ? i : j];
                };
                gputune::of_lane<Arguments>(lanes, lane).f[matrix] = at(0) | at(1) << 16;
            }
    }, &own);
}

inline void mma_16x8x16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    gputune::MmaArguments own = {c, a, {b0, b1}};
    gputune::runtime->warp_operation(gputune::mma_warp, &own);
}
