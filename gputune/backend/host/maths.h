// CUDA's floating-point functions. A fast one is its accurate twin here, so only a GPU shows its larger error.
#pragma once

#define GPUTUNE_UNARY(name) GPUTUNE_MATH(name) inline float name(float x) { return name##f(x); } \
    template <class T, class = decltype(T() % 1)> double name(T x) { return name(double(x)); }
GPUTUNE_UNARY(acos) GPUTUNE_UNARY(acosh) GPUTUNE_UNARY(asin) GPUTUNE_UNARY(asinh) GPUTUNE_UNARY(atan) GPUTUNE_UNARY(atanh)
GPUTUNE_UNARY(cbrt) GPUTUNE_UNARY(ceil) GPUTUNE_UNARY(cos) GPUTUNE_UNARY(cosh) GPUTUNE_UNARY(erf) GPUTUNE_UNARY(erfc)
GPUTUNE_UNARY(exp) GPUTUNE_UNARY(exp10) GPUTUNE_UNARY(exp2) GPUTUNE_UNARY(expm1) GPUTUNE_UNARY(fabs) GPUTUNE_UNARY(floor)
GPUTUNE_UNARY(lgamma) GPUTUNE_UNARY(log) GPUTUNE_UNARY(log10) GPUTUNE_UNARY(log1p) GPUTUNE_UNARY(log2) GPUTUNE_UNARY(logb)
GPUTUNE_UNARY(nearbyint) GPUTUNE_UNARY(rint) GPUTUNE_UNARY(round) GPUTUNE_UNARY(sin) GPUTUNE_UNARY(sinh) GPUTUNE_UNARY(sqrt)
GPUTUNE_UNARY(tan) GPUTUNE_UNARY(tanh) GPUTUNE_UNARY(tgamma) GPUTUNE_UNARY(trunc)

#define GPUTUNE_BINARY(name)                                          \
    extern "C" float name##f(float, float) noexcept;                  \
    extern "C" double name(double, double) noexcept;                  \
    template <class A, class B> auto name(A a, B b) -> decltype(a + b + 0.0f) { return name(double(a), double(b)); }
GPUTUNE_BINARY(atan2) GPUTUNE_BINARY(copysign) GPUTUNE_BINARY(fdim) GPUTUNE_BINARY(fmax) GPUTUNE_BINARY(fmin)
GPUTUNE_BINARY(fmod) GPUTUNE_BINARY(hypot) GPUTUNE_BINARY(pow) GPUTUNE_BINARY(remainder)

extern "C" {
double fma(double, double, double) noexcept;
float nextafterf(float, float) noexcept, ldexpf(float, int) noexcept, scalbnf(float, int) noexcept;
float frexpf(float, int*) noexcept, modff(float, float*) noexcept;
double nextafter(double, double) noexcept, ldexp(double, int) noexcept, scalbn(double, int) noexcept;
double frexp(double, int*) noexcept, modf(double, double*) noexcept;
void sincosf(float, float*, float*) noexcept, sincos(double, double*, double*) noexcept;
}
inline float fma(float a, float b, float c) { return fmaf(a, b, c); }
inline float modf(float x, float* whole) { return modff(x, whole); }
inline void sincos(float x, float* sine, float* cosine) { sincosf(x, sine, cosine); }

template <class T> auto abs(T x) -> decltype(+x) { return x <= 0 ? 0 - x : x; }
template <class T> bool isnan(T x) { return x != x; }
template <class T> bool isinf(T x) { return __builtin_isinf(double(x)); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(double(x)); }
template <class T> bool signbit(T x) { return __builtin_signbit(double(x)); }
// These pass over a NaN.
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
#define GPUTUNE_EXTREMES(A, B)                         \
    inline double min(A a, B b) { return fmin(a, b); } \
    inline double max(A a, B b) { return fmax(a, b); }
GPUTUNE_EXTREMES(double, double) GPUTUNE_EXTREMES(float, double) GPUTUNE_EXTREMES(double, float)

constexpr double GPUTUNE_PI = 3.141592653589793;
#define GPUTUNE_OWN(name, expression) \
    template <class T> T name(T x) { return expression; } \
    inline float name##f(float x) { return expression; }
GPUTUNE_OWN(rcbrt, 1 / cbrt(x)) GPUTUNE_OWN(sinpi, sin(GPUTUNE_PI * x)) GPUTUNE_OWN(cospi, cos(GPUTUNE_PI * x))
GPUTUNE_OWN(normcdf, erfc(x * -0.7071067811865476) / 2)
// By bisection: erfc falls from 2 to 0.
inline double gputune_erfcinv(double y) {
    if (!(y > 0 && y < 2)) return y == 0 ? __builtin_huge_val() : y == 2 ? -__builtin_huge_val() : __builtin_nan("");
    double low = -28, high = 28;
    for (int step = 0; step < 80; ++step) (erfc((low + high) / 2) > y ? low : high) = (low + high) / 2;
    return low;
}
GPUTUNE_OWN(erfcinv, gputune_erfcinv(x)) GPUTUNE_OWN(normcdfinv, -1.4142135623730951 * gputune_erfcinv(2.0 * x))
GPUTUNE_OWN(erfinv, fabs(x) < 1e-5 ? 0.886226925452758 * x : copysign(gputune_erfcinv(1.0 - fabs(x)), x))
template <class T> T rsqrt(T x) { return 1 / sqrt(x); }
inline void sincospif(float x, float* sine, float* cosine) { *sine = sinpif(x), *cosine = cospif(x); }
inline float norm3df(float a, float b, float c) { return hypotf(hypotf(a, b), c); }
inline float rnorm3df(float a, float b, float c) { return 1 / norm3df(a, b, c); }
inline float rhypotf(float a, float b) { return 1 / hypotf(a, b); }

#define __exp10f exp10f
#define __log2f log2f
#define __log10f log10f
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __tanhf tanhf
#define __sincosf sincosf
#define __powf powf
#define __fdividef fdividef
inline float fdividef(float a, float b) { return a / b; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float __frsqrt_rn(float x) { return 1 / sqrt(double(x)); }

// Operations with a stated rounding. The modes' numbers differ among processors, so the wider result is rounded here.
namespace gputune {
enum Rounding { rn, rz, ru, rd };

template <class T>
T rounded(long double exact, Rounding mode) {
    const volatile T nearest = T(exact);  // so that it is never fused with the next operation
    const bool up = mode == ru || (mode == rz && exact < 0);
    if (mode == rn || nearest == exact || (nearest > exact) == up) return nearest;
    const T towards = up ? __builtin_huge_val() : -__builtin_huge_val();
    return sizeof(T) == 4 ? nextafterf(nearest, towards) : nextafter(nearest, towards);
}

// PTX's cvt. It saturates. A NaN gives zero, or just the top bit if either type has 64 bits.
template <class T, class From>
T whole(From given, Rounding mode) {
    double x = given;
    if (x != x) return sizeof(From) == 8 || sizeof(T) == 8 ? T(1ull << (8 * sizeof(T) - 1)) : 0;
    constexpr T highest = T(~0ull >> (64 - 8 * sizeof(T) + (T(-1) < 0))), lowest = T(-1) < 0 ? -highest - 1 : 0;
    x = mode == rn ? rint(x) : mode == rz ? trunc(x) : mode == ru ? ceil(x) : floor(x);
    return x >= highest ? highest : x <= lowest ? lowest : T(x);
}
}  // namespace gputune

#define GPUTUNE_IN_MODES(define, ...) define(rn, __VA_ARGS__) define(rz, __VA_ARGS__) define(ru, __VA_ARGS__) define(rd, __VA_ARGS__)
#define GPUTUNE_ROUNDED(mode, name, T, parameters, exact) \
    inline T name##_##mode parameters { return gputune::rounded<T>(exact, gputune::mode); }
#define GPUTUNE_WHOLE(mode, name, From, To) inline To name##_##mode(From x) { return gputune::whole<To>(x, gputune::mode); }
#define GPUTUNE_ARITHMETIC(prefix, T)                                                              \
    GPUTUNE_IN_MODES(GPUTUNE_ROUNDED, prefix##add, T, (T a, T b), 1.0L * a + b)                    \
    GPUTUNE_IN_MODES(GPUTUNE_ROUNDED, prefix##sub, T, (T a, T b), 1.0L * a - b)                    \
    GPUTUNE_IN_MODES(GPUTUNE_ROUNDED, prefix##mul, T, (T a, T b), 1.0L * a * b)                    \
    GPUTUNE_IN_MODES(GPUTUNE_ROUNDED, prefix##div, T, (T a, T b), 1.0L * a / b)                    \
    GPUTUNE_IN_MODES(GPUTUNE_ROUNDED, prefix##rcp, T, (T a), 1.0L / a)                             \
    GPUTUNE_IN_MODES(GPUTUNE_ROUNDED, prefix##sqrt, T, (T a), __builtin_sqrtl(a))                  \
    GPUTUNE_IN_MODES(GPUTUNE_ROUNDED, __int2##T, T, (int a), a)                                    \
    GPUTUNE_IN_MODES(GPUTUNE_ROUNDED, __uint2##T, T, (unsigned a), a)                              \
    GPUTUNE_IN_MODES(GPUTUNE_ROUNDED, __ll2##T, T, (long long a), a)                               \
    GPUTUNE_IN_MODES(GPUTUNE_ROUNDED, __ull2##T, T, (unsigned long long a), a)                     \
    GPUTUNE_IN_MODES(GPUTUNE_WHOLE, __##T##2int, T, int)                                           \
    GPUTUNE_IN_MODES(GPUTUNE_WHOLE, __##T##2uint, T, unsigned)                                     \
    GPUTUNE_IN_MODES(GPUTUNE_WHOLE, __##T##2ll, T, long long)                                      \
    GPUTUNE_IN_MODES(GPUTUNE_WHOLE, __##T##2ull, T, unsigned long long)
GPUTUNE_ARITHMETIC(__f, float) GPUTUNE_ARITHMETIC(__d, double)
GPUTUNE_IN_MODES(GPUTUNE_ROUNDED, __double2float, float, (double a), a)
GPUTUNE_IN_MODES(GPUTUNE_ROUNDED, __fmaf, float, (float a, float b, float c), 1.0L * a * b + c)
#define GPUTUNE_TO_LONG(name, T, how)                                            \
    inline T name(double x) { return gputune::whole<T>(how(x), gputune::rz); }   \
    inline T name##f(float x) { return gputune::whole<T>(how(x), gputune::rz); }
GPUTUNE_TO_LONG(lrint, long, rint) GPUTUNE_TO_LONG(llrint, long long, rint)
GPUTUNE_TO_LONG(lround, long, round) GPUTUNE_TO_LONG(llround, long long, round)
inline double __fma_rn(double a, double b, double c) { return fma(a, b, c); }

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
inline int __double2loint(double x) { return __double_as_longlong(x); }
inline double __hiloint2double(int high, int low) { return __longlong_as_double(1ull * high << 32 | unsigned(low)); }

#define CUDART_INF_F __builtin_huge_valf()
#define CUDART_INF __builtin_huge_val()
#define CUDART_NAN_F __builtin_nanf("")
#define CUDART_PI_F 3.141592654f
#define CUDART_PI GPUTUNE_PI
