// cuda_fp16.h and cuda_bf16.h. Each operation is done in double, and rounded once.
#pragma once

namespace gputune {

// A 16-bit float with this many bits of fraction.
template <int FRACTION>
struct Narrow {
    static constexpr int BIAS = (1 << (14 - FRACTION)) - 1, ONE = 1 << FRACTION, INFINITE = 0x8000 - ONE;

    static double value(unsigned short bits) {
        const int size = bits & 0x7fff, exponent = size >> FRACTION;
        const double magnitude = size > INFINITE ? __builtin_nan("") : size == INFINITE ? __builtin_huge_val()
            : ldexp(exponent ? size % ONE + ONE : size, max(exponent, 1) - BIAS - FRACTION);
        return bits & 0x8000 ? -magnitude : magnitude;
    }

    static unsigned short bits(double x, Rounding mode = rn) {
        if (x != x) return 0x7fff;
        const int sign = signbit(x) << 15;
        if (isinf(x) || x == 0) return sign | (x == 0 ? 0 : INFINITE);
        const int exponent = max(int(logb(x)), 1 - BIAS);
        const int size = abs(whole<int>(ldexp(x, FRACTION - exponent), mode)) + (exponent + BIAS - 1) * ONE;
        const bool overflows = mode == rn || mode == (sign ? rd : ru);
        return sign | min(size, INFINITE - !overflows);
    }
};

}  // namespace gputune

#define GPUTUNE_OPERATOR(T, op)                                                      \
    inline T operator op(T a, T b) { return double(float(a)) op double(float(b)); }  \
    inline T& operator op##=(T& a, T b) { return a = a op b; }                       \
    inline T##2 operator op(T##2 a, T##2 b) { return {a.x op b.x, a.y op b.y}; }     \
    inline T##2& operator op##=(T##2& a, T##2 b) { return a = a op b; }
#define GPUTUNE_ARITHMETIC_OF(T, name, op) GPUTUNE_OPERATOR(T, op)                   \
    inline T name(T a, T b) { return a op b; }                                       \
    inline T name##_rn(T a, T b) { return a op b; }                                  \
    inline T name##_sat(T a, T b) { return __saturatef(a op b); }                    \
    inline T##2 name##2(T##2 a, T##2 b) { return a op b; }                           \
    inline T##2 name##2_rn(T##2 a, T##2 b) { return a op b; }
#define GPUTUNE_COMPARISON(T, name, op)                                              \
    inline bool operator op(T a, T b) { return float(a) op float(b); }               \
    inline bool __h##name(T a, T b) { return a == a && b == b && a op b; }           \
    inline bool operator op(T##2 a, T##2 b) { return a.x op b.x && a.y op b.y; }     \
    inline T##2 __h##name##2(T##2 a, T##2 b) { return {__h##name(a.x, b.x), __h##name(a.y, b.y)}; } \
    inline bool __hb##name##2(T##2 a, T##2 b) { return __h##name(a.x, b.x) && __h##name(a.y, b.y); }
#define GPUTUNE_OF_ONE(T, name, pair_name, expression)                               \
    inline T name(T a) { const double x = float(a); return expression; }             \
    inline T##2 pair_name(T##2 a) { return {name(a.x), name(a.y)}; }
#define GPUTUNE_FUNCTION(T, name) GPUTUNE_OF_ONE(T, h##name, h2##name, name(x))
#define GPUTUNE_OF_TWO(T, name, function)                                            \
    inline T name(T a, T b) { return function(float(a), float(b)); }                 \
    inline T##2 name##2(T##2 a, T##2 b) { return {name(a.x, b.x), name(a.y, b.y)}; }
#define GPUTUNE_TO_NARROW(mode, name, From, T) \
    inline T name##_##mode(From x) { return T##_raw{T::Format::bits(x, gputune::mode)}; }
#define GPUTUNE_CONVERSIONS(T, word, name, Other)                                    \
    GPUTUNE_IN_MODES(GPUTUNE_TO_NARROW, __##name##2##word, Other, T)                 \
    GPUTUNE_IN_MODES(GPUTUNE_WHOLE, __##word##2##name, T, Other)

// `word` is how the conversions' names spell it.
#define GPUTUNE_NARROW(T, word, FRACTION)                                                                  \
    struct T##_raw { unsigned short x; };                                                                  \
    struct T {                                                                                             \
        using Format = gputune::Narrow<FRACTION>;                                                          \
        unsigned short gputune_bits;                                                                       \
        T() = default;                                                                                     \
        T(T##_raw raw) : gputune_bits(raw.x) {}                                                            \
        template <class Number, class = decltype(Number() << 0)>                                           \
        T(Number x) : gputune_bits(Format::bits(x)) {}                                                     \
        T(float x) : gputune_bits(Format::bits(x)) {}                                                      \
        T(double x) : gputune_bits(Format::bits(x)) {}                                                     \
        operator float() const { return Format::value(gputune_bits); }                                     \
        template <class Integer, class = decltype(Integer() << 0)>                                         \
        operator Integer() const {                                                                         \
            if constexpr (Integer(2) == 1) return float(*this) != 0;                                       \
            else return gputune::whole<Integer>(float(*this), gputune::rz);                                \
        }                                                                                                  \
        operator T##_raw() const { return {gputune_bits}; }                                                \
    };                                                                                                     \
    struct alignas(4) T##2 {                                                                               \
        T x, y;                                                                                            \
        T##2() = default;                                                                                  \
        T##2(T x, T y) : x(x), y(y) {}                                                                     \
    };                                                                                                     \
    GPUTUNE_ARITHMETIC_OF(T, __hadd, +) GPUTUNE_ARITHMETIC_OF(T, __hsub, -)                                \
    GPUTUNE_ARITHMETIC_OF(T, __hmul, *) GPUTUNE_ARITHMETIC_OF(T, __hdiv, /)                                \
    GPUTUNE_COMPARISON(T, eq, ==) GPUTUNE_COMPARISON(T, ne, !=) GPUTUNE_COMPARISON(T, lt, <)               \
    GPUTUNE_COMPARISON(T, le, <=) GPUTUNE_COMPARISON(T, gt, >) GPUTUNE_COMPARISON(T, ge, >=)               \
    GPUTUNE_OF_ONE(T, __hneg, __hneg2, -x) GPUTUNE_OF_ONE(T, __habs, __habs2, fabs(x))                     \
    GPUTUNE_OF_ONE(T, hrcp, h2rcp, 1 / x) GPUTUNE_OF_ONE(T, operator-, operator-, -x)                      \
    GPUTUNE_FUNCTION(T, sqrt) GPUTUNE_FUNCTION(T, rsqrt) GPUTUNE_FUNCTION(T, exp) GPUTUNE_FUNCTION(T, exp2) \
    GPUTUNE_FUNCTION(T, exp10) GPUTUNE_FUNCTION(T, log) GPUTUNE_FUNCTION(T, log2) GPUTUNE_FUNCTION(T, log10) \
    GPUTUNE_FUNCTION(T, sin) GPUTUNE_FUNCTION(T, cos) GPUTUNE_FUNCTION(T, tanh) GPUTUNE_FUNCTION(T, ceil)  \
    GPUTUNE_FUNCTION(T, floor) GPUTUNE_FUNCTION(T, rint) GPUTUNE_FUNCTION(T, trunc)                        \
    GPUTUNE_OF_TWO(T, __hmax, fmaxf) GPUTUNE_OF_TWO(T, __hmin, fminf)                                      \
    GPUTUNE_CONVERSIONS(T, word, int, int) GPUTUNE_CONVERSIONS(T, word, uint, unsigned)                    \
    GPUTUNE_CONVERSIONS(T, word, short, short) GPUTUNE_CONVERSIONS(T, word, ushort, unsigned short)        \
    GPUTUNE_CONVERSIONS(T, word, ll, long long) GPUTUNE_CONVERSIONS(T, word, ull, unsigned long long)      \
    GPUTUNE_IN_MODES(GPUTUNE_TO_NARROW, __float2##word, float, T)                                          \
    inline T __hfma(T a, T b, T c) { return fma(double(float(a)), double(float(b)), double(float(c))); }   \
    inline T __hfma_sat(T a, T b, T c) { return __saturatef(__hfma(a, b, c)); }                            \
    inline T __hfma_relu(T a, T b, T c) { const T x = __hfma(a, b, c); return float(x) < 0 ? T(0) : x; }   \
    inline T##2 __hfma2(T##2 a, T##2 b, T##2 c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; } \
    inline T##2 __hfma2_sat(T##2 a, T##2 b, T##2 c) { return {__hfma_sat(a.x, b.x, c.x), __hfma_sat(a.y, b.y, c.y)}; } \
    inline T##2 __hfma2_relu(T##2 a, T##2 b, T##2 c) { return {__hfma_relu(a.x, b.x, c.x), __hfma_relu(a.y, b.y, c.y)}; } \
    inline T& operator++(T& a) { return a += T(1); }                                                       \
    inline T& operator--(T& a) { return a -= T(1); }                                                       \
    inline T operator++(T& a, int) { const T before = a; ++a; return before; }                             \
    inline T operator--(T& a, int) { const T before = a; --a; return before; }                             \
    inline T##2 __h2div(T##2 a, T##2 b) { return a / b; }                                                  \
    inline bool __hisnan(T a) { return a != a; }                                                           \
    inline int __hisinf(T a) { return isinf(float(a)) * (float(a) < 0 ? -1 : 1); }                         \
    inline T __float2##word(float x) { return x; }                                                         \
    inline T __double2##word(double x) { return x; }                                                       \
    inline float __##word##2float(T a) { return a; }                                                       \
    inline T##2 __float2##word##2_rn(float x) { return {x, x}; }                                           \
    inline T##2 __floats2##word##2_rn(float x, float y) { return {x, y}; }                                 \
    inline T##2 __float22##word##2_rn(float2 a) { return {a.x, a.y}; }                                     \
    inline float2 __##word##22float2(T##2 a) { return {a.x, a.y}; }                                        \
    inline T##2 __##word##2##word##2(T a) { return {a, a}; }                                               \
    inline T##2 __halves2##word##2(T x, T y) { return {x, y}; }                                         \
    inline T##2 make_##word##2(T x, T y) { return {x, y}; }                                                \
    inline float __low2float(T##2 a) { return a.x; }                                                       \
    inline float __high2float(T##2 a) { return a.y; }                                                      \
    inline T __low2##word(T##2 a) { return a.x; }                                                          \
    inline T __high2##word(T##2 a) { return a.y; }                                                         \
    inline T##2 __low2##word##2(T##2 a) { return {a.x, a.x}; }                                             \
    inline T##2 __high2##word##2(T##2 a) { return {a.y, a.y}; }                                            \
    inline T##2 __lows2##word##2(T##2 a, T##2 b) { return {a.x, b.x}; }                                    \
    inline T##2 __highs2##word##2(T##2 a, T##2 b) { return {a.y, b.y}; }                                   \
    inline T##2 __lowhigh2highlow(T##2 a) { return {a.y, a.x}; }                                           \
    inline short __##word##_as_short(T a) { return a.gputune_bits; }                                       \
    inline unsigned short __##word##_as_ushort(T a) { return a.gputune_bits; }                             \
    inline T __ushort_as_##word(unsigned short bits) { return T##_raw{bits}; }                             \
    inline T __short_as_##word(short bits) { return __ushort_as_##word(bits); }

GPUTUNE_NARROW(__half, half, 10)
GPUTUNE_NARROW(__nv_bfloat16, bfloat16, 7)
using half = __half;
using half2 = __half2;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;
