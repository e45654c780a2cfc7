// What device code takes from C's and C++'s headers for mathematics. NVRTC has the functions, but none of the headers.
#pragma once

#undef INFINITY
#undef NAN
#define INFINITY ((float)(1e300 * 1e300))
#define NAN (-(INFINITY * 0.0f))
#define HUGE_VALF INFINITY
#define HUGE_VAL ((double)INFINITY)
#define M_E 2.718281828459045
#define M_LOG2E 1.4426950408889634
#define M_LOG10E 0.4342944819032518
#define M_LN2 0.6931471805599453
#define M_LN10 2.302585092994046
#define M_PI 3.141592653589793
#define M_PI_2 1.5707963267948966
#define M_PI_4 0.7853981633974483
#define M_1_PI 0.3183098861837907
#define M_2_PI 0.6366197723675814
#define M_2_SQRTPI 1.1283791670955126
#define M_SQRT2 1.4142135623730951
#define M_SQRT1_2 0.7071067811865476
#define FLT_MAX 0x1.fffffep127f
#define FLT_MIN 0x1p-126f
#define FLT_EPSILON 0x1p-23f
#define DBL_MAX 0x1.fffffffffffffp1023
#define DBL_MIN 0x1p-1022
#define DBL_EPSILON 0x1p-52
#define FLT_MANT_DIG 24
#define DBL_MANT_DIG 53
#define RAND_MAX 0x7fffffff
#define CHAR_BIT 8
#define CHAR_MIN (-128)
#define CHAR_MAX 127
#define SCHAR_MIN (-128)
#define SCHAR_MAX 127
#define UCHAR_MAX 255
#define SHRT_MIN (-32768)
#define SHRT_MAX 32767
#define USHRT_MAX 65535
#define INT_MIN (-INT_MAX - 1)
#define INT_MAX 0x7fffffff
#define UINT_MAX 0xffffffffu
#define LONG_MIN (-LONG_MAX - 1)
#define LONG_MAX 0x7fffffffffffffffl
#define ULONG_MAX 0xfffffffffffffffful
#define LLONG_MIN (-LLONG_MAX - 1)
#define LLONG_MAX 0x7fffffffffffffffll
#define ULLONG_MAX 0xffffffffffffffffull

#ifndef CUDART_VERSION
#define CUDART_VERSION (1000 * __CUDACC_VER_MAJOR__ + 10 * __CUDACC_VER_MINOR__)
#endif
#define CUDA_VERSION CUDART_VERSION

typedef unsigned uint;
typedef unsigned short ushort;

#ifdef __CUDACC_RTC__
#define offsetof(type, member) __INTADDR__(&((type*)0)->member)

// It has these only for floats and for doubles.
#define GPUTUNE_OF_WHOLE(name) \
    template <class Whole, class = decltype(Whole() % 1)> __device__ double name(Whole x) { return name(double(x)); }
#define GPUTUNE_OF_MIXED(name) template <class One, class Other> \
    __device__ auto name(One x, Other y) -> decltype(double(x + y + 0.0)) { return name(double(x), double(y)); }
GPUTUNE_OF_WHOLE(sqrt) GPUTUNE_OF_WHOLE(exp) GPUTUNE_OF_WHOLE(log) GPUTUNE_OF_WHOLE(log2) GPUTUNE_OF_WHOLE(log10)
GPUTUNE_OF_WHOLE(sin) GPUTUNE_OF_WHOLE(cos) GPUTUNE_OF_WHOLE(floor) GPUTUNE_OF_WHOLE(ceil) GPUTUNE_OF_WHOLE(fabs)
GPUTUNE_OF_MIXED(pow) GPUTUNE_OF_MIXED(fmin) GPUTUNE_OF_MIXED(fmax) GPUTUNE_OF_MIXED(fmod) GPUTUNE_OF_MIXED(atan2)
#else
#define offsetof __builtin_offsetof
#endif

namespace std {
using ::size_t, ::ptrdiff_t, ::printf, ::memcpy, ::memset;
using ::abs, ::fabs, ::fmin, ::fmax, ::fmod, ::fma, ::copysign, ::floor, ::ceil, ::trunc, ::round, ::rint, ::nearbyint;
using ::sqrt, ::cbrt, ::hypot, ::pow, ::exp, ::exp2, ::expm1, ::log, ::log2, ::log10, ::log1p, ::erf, ::erfc;
using ::sin, ::cos, ::tan, ::asin, ::acos, ::atan, ::atan2, ::sinh, ::cosh, ::tanh, ::lgamma, ::tgamma;
using ::asinh, ::acosh, ::atanh, ::ldexp, ::scalbn, ::frexp, ::modf, ::logb, ::remainder, ::fdim, ::nextafter;
using ::lround, ::llround, ::lrint, ::llrint, ::isnan, ::isinf, ::isfinite, ::signbit;
}
