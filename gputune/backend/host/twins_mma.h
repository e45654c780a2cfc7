// Host twins of templates/cores/hardware_mma.cuh. They are part of twins.h.
#pragma once

namespace gputune {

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
