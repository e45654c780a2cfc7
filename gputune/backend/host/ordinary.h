// The rest of the CUDA language, for users' kernels. It includes no header of the host, which would clash with CUDA's.
#pragma once
#define GPUTUNE_ORDINARY
#include "prelude.h"

#define __CUDACC__ 1
#define __noinline__ __attribute__((__noinline__))
#undef __shared__
#define __shared__ thread_local  // which, unlike __thread, may come before `static`, and takes a type with a constructor
#define __builtin_align__ __align__
#define __managed__
#define __grid_constant__
#define __maxnreg__(registers)
#define __builtin_assume(condition) void(0)
#define NULL __null
#define assert(condition) ((condition) ? void(0) : gputune_assertion_failed(__LINE__))
inline void gputune_assertion_failed(int line) { gputune::runtime->fail("an assertion failed on line", line); }
inline void __trap() { gputune::runtime->fail("the kernel trapped in lane", gputune::lane()); }

using ptrdiff_t = __PTRDIFF_TYPE__;
extern "C" int printf(const char*, ...);
extern "C" void* memcpy(void*, const void*, size_t) noexcept;
extern "C" void* memset(void*, int, size_t) noexcept;

alignas(1024) static char gputune_dynamic[gputune::MAX_SHARED_BYTES];
GPUTUNE_VISIBLE void* gputune_find_gputune_dynamic() { return gputune_dynamic; }

inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __threadfence_system() {}
inline void __nanosleep(unsigned) {}
#define GPUTUNE_CACHED(load, store)                                   \
    template <class T> T load(const T* from) { return *from; }        \
    template <class T> void store(T* to, typename gputune_same<T>::type value) { *to = value; }
GPUTUNE_CACHED(__ldca, __stwb) GPUTUNE_CACHED(__ldcg, __stcg) GPUTUNE_CACHED(__ldcs, __stcs) GPUTUNE_CACHED(__ldcv, __stwt)
#define __ldlu __ldcs

// Vectors. prelude.h has four of them.
#define GPUTUNE_VECTOR(name, T, count, ...) struct alignas(count == 3 ? sizeof(T) : count * sizeof(T) > 16 ? 16 : count * sizeof(T)) name##count { T __VA_ARGS__; };
#define GPUTUNE_ODD_VECTORS(name, T)                          \
    GPUTUNE_VECTOR(name, T, 1, x)                             \
    inline name##1 make_##name##1(T x) { return {x}; }        \
    inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }
#define GPUTUNE_EVEN_MAKERS(name, T)                          \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
#define GPUTUNE_VECTORS(name, T)                                                    \
    GPUTUNE_VECTOR(name, T, 2, x, y) GPUTUNE_VECTOR(name, T, 4, x, y, z, w)         \
    GPUTUNE_EVEN_MAKERS(name, T) GPUTUNE_ODD_VECTORS(name, T)
#define GPUTUNE_ALL_VECTORS(name, T) GPUTUNE_VECTOR(name, T, 3, x, y, z) GPUTUNE_VECTORS(name, T)
GPUTUNE_ALL_VECTORS(char, signed char) GPUTUNE_ALL_VECTORS(uchar, unsigned char)
GPUTUNE_ALL_VECTORS(short, short) GPUTUNE_ALL_VECTORS(ushort, unsigned short)
GPUTUNE_ALL_VECTORS(long, long) GPUTUNE_ALL_VECTORS(ulong, unsigned long) GPUTUNE_ALL_VECTORS(double, double)
GPUTUNE_ALL_VECTORS(longlong, long long) GPUTUNE_ALL_VECTORS(ulonglong, unsigned long long)
GPUTUNE_VECTOR(float, float, 3, x, y, z) GPUTUNE_ODD_VECTORS(float, float)
GPUTUNE_VECTOR(int, int, 3, x, y, z) GPUTUNE_ODD_VECTORS(int, int) GPUTUNE_EVEN_MAKERS(int, int)
using uint3 = gputune::Dim3;
GPUTUNE_VECTORS(uint, unsigned)
struct dim3 : uint3 {
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : uint3{x, y, z} {}
    constexpr dim3(uint3 other) : uint3(other) {}
};

#include "maths.h"
#include "integers.h"
#include "undefined.h"
#include "conversions.h"
