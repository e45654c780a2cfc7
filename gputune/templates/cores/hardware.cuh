// The hardware instructions that all kernels share. Each here and in hardware_*.cuh has a twin in backend/host/.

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

#endif
