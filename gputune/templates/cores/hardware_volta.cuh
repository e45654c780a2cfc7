// The instruction of the Volta core.
#include "cores/hardware.cuh"

#ifndef GPUTUNE_HOST

#define VOLTA_MULTIPLY(layouts)                                                                             \
    asm volatile("mma.sync.aligned.m8n8k4." layouts ".f32.f16.f16.f32 {%0,%1,%2,%3,%4,%5,%6,%7}, "          \
        "{%8,%9}, {%10,%11}, {%0,%1,%2,%3,%4,%5,%6,%7};"                                                    \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]), "+f"(c[7])    \
        : "r"(a[0]), "r"(a[1]), "r"(b[0]), "r"(b[1]))

// Four separate 8 x 8 x 4 products, each by a quad pair: lanes 4q to 4q + 3, and the four 16 lanes on.
template <bool A_K_MAJOR, bool B_K_MAJOR>
DEVICE void mma_8x8x4(float (&c)[8], const unsigned* a, const unsigned* b) {
    if constexpr (A_K_MAJOR && B_K_MAJOR) VOLTA_MULTIPLY("row.col");
    else if constexpr (A_K_MAJOR) VOLTA_MULTIPLY("row.row");
    else if constexpr (B_K_MAJOR) VOLTA_MULTIPLY("col.col");
    else VOLTA_MULTIPLY("col.row");
}

#endif
