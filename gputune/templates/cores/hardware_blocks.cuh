// How the blocks of one launch hand data to each other.
#include "cores/hardware.cuh"

#ifndef GPUTUNE_HOST

template <class T>
DEVICE void store_for_others(void* to, const T& value) { *static_cast<T*>(to) = value; }

// Past L1, which is not kept up with other blocks' stores.
template <class T>
DEVICE T load_from_others(const void* from) {
    T value;
    float* v = value.items;
    if constexpr (T::SIZE == 4)
        asm volatile("ld.global.cg.v4.f32 {%0,%1,%2,%3}, [%4];"
                     : "=f"(v[0]), "=f"(v[1]), "=f"(v[2]), "=f"(v[3]) : "l"(__cvta_generic_to_global(from)) : "memory");
    else
        _Pragma("unroll") for (int i = 0; i < T::SIZE; ++i)
            asm volatile("ld.global.cg.f32 %0, [%1];" : "=f"(v[i]) : "l"(__cvta_generic_to_global(from) + 4 * i) : "memory");
    return value;
}

DEVICE void device_fence() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// Whether this is the last of `count` to arrive, who leaves the counter at zero again.
DEVICE bool arrive(unsigned* counter, unsigned count) { return atomicInc(counter, count - 1) == count - 1; }

#endif
