// Every hardware instruction that the templates use. Each has a host twin, in runner/host/twins.h.

#define DEVICE __device__ __forceinline__

#ifndef GPUTUNE_HOST

DEVICE char* dynamic_shared() {
    extern __shared__ __align__(128) char shared_bytes[];
    return shared_bytes;
}

// One access of sizeof(T) bytes, to global or shared memory. An inactive load gives zeros.
template <class T>
DEVICE T load(const void* from, bool active = true) {
    T value = {};
    if (active) value = *static_cast<const T*>(from);
    return value;
}

template <class T>
DEVICE void store(void* to, const T& value, bool active = true) {
    if (active) *static_cast<T*>(to) = value;
}

DEVICE float half_to_float(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE unsigned short float_to_half(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

DEVICE unsigned shared_address(const void* pointer) { return unsigned(__cvta_generic_to_shared(pointer)); }

// Asynchronous copies from global to shared memory (sm_80). An inactive copy writes zeros.
template <int BYTES>
DEVICE void copy_async(void* to, const void* from, bool active) {
    static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16, "cp.async moves 4, 8 or 16 bytes");
    const int source_bytes = active ? BYTES : 0;
    if constexpr (BYTES == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     :: "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(source_bytes) : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                     :: "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "n"(BYTES), "r"(source_bytes)
                     : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Wait until at most PENDING of this thread's committed groups are unfinished.
template <int PENDING>
DEVICE void wait_copies() { asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory"); }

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

DEVICE void wmma_store(float* tile, const float (&c)[8], int stride) {
    asm volatile("wmma.store.d.sync.aligned.row.m16n16k16.shared.f32 [%0], {%1,%2,%3,%4,%5,%6,%7,%8}, %9;"
                 :: "r"(shared_address(tile)), "f"(c[0]), "f"(c[1]), "f"(c[2]), "f"(c[3]), "f"(c[4]), "f"(c[5]),
                    "f"(c[6]), "f"(c[7]), "r"(stride) : "memory");
}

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

// c += a x b on a 16 x 8 x 16 tile (sm_80).
DEVICE void mma_16x8x16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

#endif
