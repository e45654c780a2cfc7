// The part of <algorithm> that device code uses.
#pragma once

#ifndef __CUDACC_RTC__
#include <array>  // which has min and max, without the C library that <algorithm> would bring
#endif

namespace std {
#ifdef __CUDACC_RTC__
template <class Item> __device__ constexpr const Item& min(const Item& one, const Item& other) {
    return other < one ? other : one;
}
template <class Item> __device__ constexpr const Item& max(const Item& one, const Item& other) {
    return one < other ? other : one;
}
#endif
template <class Item> __device__ constexpr const Item& clamp(const Item& item, const Item& low, const Item& high) {
    return item < low ? low : high < item ? high : item;
}
}
