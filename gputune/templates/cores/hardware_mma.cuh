// The instructions of the mma.sync core.
#include "cores/hardware.cuh"

#ifndef GPUTUNE_HOST

// Four 8 x 8 matrices of halves; lanes 8i to 8i + 7 point at the rows of matrix i (sm_75).
template <bool TRANSPOSE>
DEVICE void load_matrices(unsigned (&f)[4], const void* row) {
    if constexpr (TRANSPOSE)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3]) : "r"(shared_address(row)) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3]) : "r"(shared_address(row)) : "memory");
}

// c += a x b on a tile of 16 x 8, and 32 bytes deep (sm_80).
#define DEFINE_MMA(name, shape, type)                                                                       \
    DEVICE void name(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {                     \
        asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "                        \
                     "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                \
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                       \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                       \
    }
DEFINE_MMA(mma_16x8x16, "m16n8k16", "f16")
DEFINE_MMA(mma_16x8x16_bf16, "m16n8k16", "bf16")
DEFINE_MMA(mma_16x8x8_tf32, "m16n8k8", "tf32")

#endif
