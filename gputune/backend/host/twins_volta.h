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
        float a[8][4], b[4][8], c[8][8];
        const auto sum = [&](int t, int v) -> float& { return c[(t & 5) + (v & 2)][(t & 2) + (v & 5)]; };
        for (int t = 0; t < 8; ++t)
            for (int v = 0; v < 4; ++v) {
                (A_K_MAJOR ? a[t][v] : a[t / 4 * 4 + v][t % 4]) = half_to_float(member(t).a[v / 2] >> v % 2 * 16);
                (B_K_MAJOR ? b[v][t] : b[t % 4][t / 4 * 4 + v]) = half_to_float(member(t).b[v / 2] >> v % 2 * 16);
            }
        for (int at = 0; at < 64; ++at) sum(at / 8, at % 8) = member(at / 8).c[at % 8];
        runtime->tensor_sums(c[0], a[0], b[0], 8, 8, 4, TensorType::f16, 70);
        for (int at = 0; at < 64; ++at) member(at / 8).c[at % 8] = sum(at / 8, at % 8);
    }
}

}  // namespace gputune

template <bool A_K_MAJOR, bool B_K_MAJOR>
inline void mma_8x8x4(float (&c)[8], const unsigned* a, const unsigned* b) {
    gputune::VoltaArguments own = {c, a, b};
    gputune::runtime->warp_operation(gputune::volta_warp<A_K_MAJOR, B_K_MAJOR>, &own);
}
