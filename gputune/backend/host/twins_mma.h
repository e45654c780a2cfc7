// Host twins of templates/cores/hardware_mma.cuh. They are part of twins.h.
#pragma once

namespace gputune {

struct MmaArguments { float* c; const unsigned* a; unsigned b[2]; };

// The hardware ignores a TF32 register's lowest 13 bits.
template <TensorType TYPE>
float mma_element(unsigned word, int index) {
    if (TYPE == TensorType::f16) return half_to_float(word >> 16 * index);
    return __builtin_bit_cast(float, TYPE == TensorType::tf32 ? word & 0xffffe000u : word >> 16 * index << 16);
}

// The m16n8 layouts: lane = 4 * group + member, and each register holds EACH neighbours along k. Those of c hold one
// sum each, in pairs along n.
template <TensorType TYPE>
void mma_warp(void* const* lanes) {
    constexpr int EACH = TYPE == TensorType::tf32 ? 1 : 2, DEPTH = 8 * EACH;
    float a[16][DEPTH], b[DEPTH][8], sums[16][8];
    const auto sum = [&](int lane, int i) -> float& { return sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2]; };
    for (int lane = 0; lane < 32; ++lane) {
        const auto& it = of_lane<MmaArguments>(lanes, lane);
        for (int i = 0; i < 4; ++i) sum(lane, i) = it.c[i];
        for (int index = 0; index < EACH; ++index) {
            const int group = lane / 4, k = lane % 4 * EACH + index;
            for (int i = 0; i < 4; ++i) a[group + i % 2 * 8][k + i / 2 * (DEPTH / 2)] = mma_element<TYPE>(it.a[i], index);
            for (int i = 0; i < 2; ++i) b[k + i * (DEPTH / 2)][group] = mma_element<TYPE>(it.b[i], index);
        }
    }
    runtime->tensor_sums(sums[0], a[0], b[0], 16, 8, DEPTH, TYPE, max(runtime->capability, 75));
    for (int lane = 0; lane < 32; ++lane)
        for (int i = 0; i < 4; ++i) of_lane<MmaArguments>(lanes, lane).c[i] = sum(lane, i);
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

#define GPUTUNE_MMA(name, type)                                                              \
    inline void name(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {      \
        gputune::MmaArguments own = {c, a, {b0, b1}};                                        \
        gputune::runtime->warp_operation(gputune::mma_warp<gputune::TensorType::type>, &own);   \
    }
GPUTUNE_MMA(mma_16x8x16, f16)
GPUTUNE_MMA(mma_16x8x16_bf16, bf16)
GPUTUNE_MMA(mma_16x8x8_tf32, tf32)

inline unsigned round_to_tf32(unsigned bits) {
    return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fffe000 : (bits + 0x1000) & 0xffffe000u;
}
