// The CUDA language, as far as the built-in kernels use it. The host compiler builds the very text that NVRTC gets.
#pragma once
#include "runtime.h"

#define GPUTUNE_HOST
#define __global__
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((__aligned__(bytes)))
// Thread-local storage is one block of memory for the whole library, which the runtime can poison.
#define __shared__ __thread

namespace gputune { static Runtime* runtime; }
// Through a function, as a user's macro could have a member's name.
#define GPUTUNE_BUILT_IN(member) static inline const gputune::Dim3& gputune_##member() { return gputune::runtime->member; }
GPUTUNE_BUILT_IN(thread_idx) GPUTUNE_BUILT_IN(block_idx) GPUTUNE_BUILT_IN(block_dim) GPUTUNE_BUILT_IN(grid_dim)
#define threadIdx gputune_thread_idx()
#define blockIdx gputune_block_idx()
#define blockDim gputune_block_dim()
#define gridDim gputune_grid_dim()

using size_t = __SIZE_TYPE__;
constexpr int warpSize = 32;
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) int2 { int x, y; };
struct alignas(16) int4 { int x, y, z, w; };
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

#define GPUTUNE_MATH(name) \
    extern "C" float name##f(float) noexcept; \
    extern "C" double name(double) noexcept;
GPUTUNE_MATH(erf) GPUTUNE_MATH(exp) GPUTUNE_MATH(exp2) GPUTUNE_MATH(log) GPUTUNE_MATH(log2) GPUTUNE_MATH(sqrt)
GPUTUNE_MATH(tanh) GPUTUNE_MATH(sin) GPUTUNE_MATH(cos) GPUTUNE_MATH(fabs) GPUTUNE_MATH(floor) GPUTUNE_MATH(ceil)
GPUTUNE_MATH(trunc) GPUTUNE_MATH(expm1) GPUTUNE_MATH(log1p) GPUTUNE_MATH(rint) GPUTUNE_MATH(tan) GPUTUNE_MATH(atan)
GPUTUNE_MATH(asin) GPUTUNE_MATH(acos) GPUTUNE_MATH(sinh) GPUTUNE_MATH(cosh) GPUTUNE_MATH(asinh) GPUTUNE_MATH(acosh)
GPUTUNE_MATH(atanh)
extern "C" float fmodf(float, float) noexcept;
extern "C" double fmod(double, double) noexcept;
extern "C" double pow(double, double) noexcept;
extern "C" float fmaf(float, float, float) noexcept;
extern "C" float fmaxf(float, float) noexcept;
extern "C" float fminf(float, float) noexcept;
extern "C" float powf(float, float) noexcept;
#define __expf expf
#define __logf logf
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a > b ? a : b; }
template <class T> T __ldg(const T* from) { return *from; }

inline void __syncthreads() { gputune::runtime->block_barrier(); }

namespace gputune {

inline int lane() { return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32; }

template <class T> constexpr bool IS_POINTER = false;
template <class T> constexpr bool IS_POINTER<T*> = true;

template <class Parameter>
Parameter argument(void* const* args, int index) {
    if (runtime->scalar_bytes[index] != (IS_POINTER<Parameter> ? 0 : sizeof(Parameter)))
        runtime->fail("the launch's argument does not match the type of parameter", index);
    if constexpr (IS_POINTER<Parameter>) return static_cast<Parameter>(args[index]);
    else {
        alignas(Parameter) char bytes[sizeof(Parameter)];
        return *static_cast<Parameter*>(__builtin_memcpy(bytes, args[index], sizeof bytes));
    }
}

template <class... Parameters>
void gputune_call(Runtime* given, void (*kernel)(Parameters...), void* const* args, int count) {
    runtime = given;
    if (count != sizeof...(Parameters))
        runtime->fail("the launch's arguments do not match a parameter count of", sizeof...(Parameters));
    // A braced list is evaluated from left to right.
    struct InOrder { InOrder(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); } };
    int next = 0;
    InOrder{kernel, argument<Parameters>(args, next++)...};
}

}  // namespace gputune

#include "warp.h"
#include "atomics.h"

#define GPUTUNE_VISIBLE extern "C" __attribute__((__visibility__("default")))
#define GPUTUNE_EXPORT(gputune_name, ...)                                                                         \
    GPUTUNE_VISIBLE void gputune_call_##gputune_name(gputune::Runtime* gputune_0, void* const* gputune_1, int gputune_2) { \
        gputune_call(gputune_0, &__VA_ARGS__, gputune_1, gputune_2);                                              \
    }
