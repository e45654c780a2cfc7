// This comes before any header of libcu++, which under NVRTC makes the 64-bit integers `long long`.
// With nvcc they are `long`, which overloads and templates can tell.
#pragma once

#ifndef GPUTUNE_LONG_LONG
#define int64_t gputune_int64_t
#define uint64_t gputune_uint64_t
#define intptr_t gputune_intptr_t
#define uintptr_t gputune_uintptr_t
#include <cuda/std/cstdint>
#undef int64_t
#undef uint64_t
#undef intptr_t
#undef uintptr_t

_LIBCUDACXX_BEGIN_NAMESPACE_STD
typedef long int64_t, intptr_t;
typedef unsigned long uint64_t, uintptr_t;
_LIBCUDACXX_END_NAMESPACE_STD
#endif
