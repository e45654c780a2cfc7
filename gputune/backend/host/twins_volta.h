// The host twin of templates/cores/hardware_volta.cuh. It is part of twins.h.
#pragma once

namespace gputune {

struct VoltaArguments { float* c; const unsigned *a, *b; };

template <bool A_K_MAJOR, bool B_K_MAJOR>
void volta_warp(void* const* lanes) {
    for (int pair = 0; pair < 4; ++pair) {
        const auto member = [&](int t) -> VoltaArguments& {
            return of_lane<VoltaArguments>(lanes, 4 * pair + t % 4 + t / 4 * 16);
        };
        // A K-major member holds one row at four depths, and any other four rows at one depth.
        float a[8][4], b[8][4];
        for (int t = 0; t < 8; ++t)
            for (int v = 0; v < 4; ++v) {
                (A_K_MAJOR ? a[t][v] : a[t / 4 * 4 + v][t % 4]) = half_to_float(member(t).a[v / 2] >> v % 2 * 16);
                (B_K_MAJOR ? b[t][v] : b[t / 4 * 4 + v][t % 4]) = half_to_float(member(t).b[v / 2] >> v % 2 * 16);
            }
        for (int t = 0; t < 8; ++t)
            for (int v = 0; v < 8; ++v) {
                const float *row = a[(t & 5) + (v & 2)], *column = b[(t & 2) + (v & 5)];
                member(t).c[v] += row[0] * column[0] + row[1] * column[1] + row[2] * column[2] + row[3] * column[3];
            }
    }
}

}  // namespace gputune

template <bool A_K_MAJOR, bool B_K_MAJOR>
inline void mma_8x8x4(float (&c)[8], const unsigned* a, const unsigned* b) {
    gputune::VoltaArguments own = {c, a, b};
    gputune::runtime->warp_operation(gputune::volta_warp<A_K_MAJOR, B_K_MAJOR>, &own);
}
