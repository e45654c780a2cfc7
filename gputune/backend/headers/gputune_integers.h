// stdint.h. This comes before any other header of libcu++.
#pragma once

#ifdef __CUDACC_RTC__
// Under NVRTC, libcu++ makes these `long long`. With nvcc they are `long`, which overloads and templates can tell.
#define int64_t gputune_int64_t
#define uint64_t gputune_uint64_t
#define intptr_t gputune_intptr_t
#define uintptr_t gputune_uintptr_t
#include <cuda/std/cstdint>
#undef int64_t
#undef uint64_t
#undef intptr_t
#undef uintptr_t
typedef long int64_t, intptr_t;
typedef unsigned long uint64_t, uintptr_t;
#ifndef SIZE_MAX
#define SIZE_MAX (~0ul)
#endif

_LIBCUDACXX_BEGIN_NAMESPACE_STD
using ::int64_t, ::uint64_t, ::intptr_t, ::uintptr_t;
_LIBCUDACXX_END_NAMESPACE_STD
namespace std {
using ::int8_t, ::uint8_t, ::int16_t, ::uint16_t, ::int32_t, ::uint32_t, ::int64_t, ::uint64_t;
using ::intptr_t, ::uintptr_t;
}

// These two would declare them again, if they knew of NVRTC.
#include <nv/target>
#undef __CUDACC_RTC__
#include <cuda_awbarrier_helpers.h>
#include <cuda_pipeline_helpers.h>
#define __CUDACC_RTC__ 1
#else
#include <cstdint>
#endif
