// stdint.h for a 64-bit Linux. libcu++'s would bring names that clash with a file's own, such as `cuda`.
#pragma once

#ifdef GPUTUNE_LONG_LONG  // the file declares them so itself
typedef long long int64_t, intptr_t;
typedef unsigned long long uint64_t, uintptr_t;
#else
typedef long int64_t, intptr_t;
typedef unsigned long uint64_t, uintptr_t;
#endif
typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef short int16_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned uint32_t;

// The rarer ones are as libcu++ has them.
#define GPUTUNE_WIDTH(bits, type)                                          \
    typedef signed type int_fast##bits##_t, int_least##bits##_t;           \
    typedef unsigned type uint_fast##bits##_t, uint_least##bits##_t;       \
    namespace std {                                                        \
    using ::int##bits##_t, ::int_fast##bits##_t, ::int_least##bits##_t;    \
    using ::uint##bits##_t, ::uint_fast##bits##_t, ::uint_least##bits##_t; \
    }
GPUTUNE_WIDTH(8, char) GPUTUNE_WIDTH(16, short) GPUTUNE_WIDTH(32, int) GPUTUNE_WIDTH(64, long long)
typedef long long intmax_t;
typedef unsigned long long uintmax_t;
namespace std { using ::intptr_t, ::uintptr_t, ::intmax_t, ::uintmax_t; }

#define INT8_MAX 0x7f
#define INT8_MIN (-INT8_MAX - 1)
#define UINT8_MAX 0xff
#define INT16_MAX 0x7fff
#define INT16_MIN (-INT16_MAX - 1)
#define UINT16_MAX 0xffff
#define INT32_MAX 0x7fffffff
#define INT32_MIN (-INT32_MAX - 1)
#define UINT32_MAX 0xffffffffu
#define INT64_MAX 0x7fffffffffffffffl
#define INT64_MIN (-INT64_MAX - 1)
#define UINT64_MAX 0xfffffffffffffffful
#define SIZE_MAX UINT64_MAX
#define INT32_C(number) number
#define UINT32_C(number) number##u
#define INT64_C(number) number##l
#define UINT64_C(number) number##ul
#define PRId32 "d"
#define PRIu32 "u"
#define PRId64 "ld"
#define PRIu64 "lu"
