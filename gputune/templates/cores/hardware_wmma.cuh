// The instructions of the WMMA core.
#include "cores/hardware.cuh"

#ifndef GPUTUNE_HOST

// WMMA on 16 x 16 x 16 tiles (sm_70). Which lane holds which element is unspecified.
// K_MAJOR operands have consecutive k side by side: row-major for A, column-major for B.
#define WMMA_LOAD(operand_and_layout)                                                                       \
    asm volatile("wmma.load." operand_and_layout ".m16n16k16.shared.f16 {%0,%1,%2,%3,%4,%5,%6,%7}, [%8], %9;" \
                 : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3]), "=r"(f[4]), "=r"(f[5]), "=r"(f[6]), "=r"(f[7]) \
                 : "r"(shared_address(tile)), "r"(stride) : "memory")

template <bool K_MAJOR>
DEVICE void wmma_load_a(unsigned (&f)[8], const void* tile, int stride) {
    if constexpr (K_MAJOR) WMMA_LOAD("a.sync.aligned.row"); else WMMA_LOAD("a.sync.aligned.col");
}

template <bool K_MAJOR>
DEVICE void wmma_load_b(unsigned (&f)[8], const void* tile, int stride) {
    if constexpr (K_MAJOR) WMMA_LOAD("b.sync.aligned.col"); else WMMA_LOAD("b.sync.aligned.row");
}

#define WMMA_MULTIPLY(layouts)                                                                              \
    asm volatile("wmma.mma.sync.aligned." layouts ".m16n16k16.f32.f32 {%0,%1,%2,%3,%4,%5,%6,%7}, "          \
        "{%8,%9,%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19,%20,%21,%22,%23}, {%0,%1,%2,%3,%4,%5,%6,%7};"    \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]), "+f"(c[7])    \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(a[4]), "r"(a[5]), "r"(a[6]), "r"(a[7]),           \
          "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), "r"(b[4]), "r"(b[5]), "r"(b[6]), "r"(b[7]))

template <bool A_K_MAJOR, bool B_K_MAJOR>
DEVICE void wmma_multiply(float (&c)[8], const unsigned (&a)[8], const unsigned (&b)[8]) {
    if constexpr (A_K_MAJOR && B_K_MAJOR) WMMA_MULTIPLY("row.col");
    else if constexpr (A_K_MAJOR) WMMA_MULTIPLY("row.row");
    else if constexpr (B_K_MAJOR) WMMA_MULTIPLY("col.col");
    else WMMA_MULTIPLY("col.row");
}

#define WMMA_STORE(layout)                                                                                  \
    asm volatile("wmma.store.d.sync.aligned." layout ".m16n16k16.shared.f32 [%0], {%1,%2,%3,%4,%5,%6,%7,%8}, %9;" \
                 :: "r"(shared_address(tile)), "f"(c[0]), "f"(c[1]), "f"(c[2]), "f"(c[3]), "f"(c[4]), "f"(c[5]), \
                    "f"(c[6]), "f"(c[7]), "r"(stride) : "memory")

DEVICE void wmma_store(float* tile, const float (&c)[8], int stride) { WMMA_STORE("row"); }
DEVICE void wmma_store_transposed(float* tile, const float (&c)[8], int stride) { WMMA_STORE("col"); }

#endif
