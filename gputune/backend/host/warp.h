// Shuffles, votes and the other operations among a warp's lanes.
#pragma once

namespace gputune {

// Each lane gets what `combine` makes of its own entry and of all lanes', which are null outside the mask.
template <class T, class Result>
struct Exchange {
    T value;
    int setting;
    Result result;

    template <Result (*combine)(const Exchange& own, const Exchange* const* lanes)>
    Result among(unsigned mask) {
        runtime->masked_operation(mask, [](void* const* lanes) {
            for (int i = 0; i < 32; ++i)
                if (auto* own = static_cast<Exchange*>(lanes[i]))
                    own->result = combine(*own, reinterpret_cast<const Exchange* const*>(lanes));
        }, this);
        return result;
    }
};

// What a lane that takes no part gives is undefined. A user's kernel may well leave it unused.
template <class T>
T from_source(const Exchange<T, T>& own, const Exchange<T, T>* const* lanes) {
    if (lanes[own.setting]) return lanes[own.setting]->value;
#ifndef GPUTUNE_ORDINARY
    runtime->fail("a shuffle reads from exited lane", own.setting);
#endif
    T poison = own.value;
    __builtin_memset(static_cast<void*>(&poison), 0xff, sizeof poison);
    return poison;
}

template <class T>
T shuffle(T value, int source, unsigned mask = ~0u) {
    return Exchange<T, T>{value, source, value}.template among<from_source<T>>(mask);
}

template <class T>
unsigned equal_lanes(const Exchange<T, unsigned>& own, const Exchange<T, unsigned>* const* lanes) {
    unsigned found = 0;
    for (int i = 0; i < 32; ++i)
        found |= unsigned(lanes[i] && !__builtin_memcmp(&lanes[i]->value, &own.value, sizeof(T))) << i;
    return found;
}

inline unsigned true_lanes(const Exchange<bool, unsigned>&, const Exchange<bool, unsigned>* const* lanes) {
    unsigned found = 0;
    for (int i = 0; i < 32; ++i) found |= unsigned(lanes[i] && lanes[i]->value) << i;
    return found;
}

template <class T, T (*combine)(T, T)>
T over_lanes(const Exchange<T, T>& own, const Exchange<T, T>* const* lanes) {
    T total = own.value;
    for (int i = 0; i < 32; ++i)
        if (lanes[i] && lanes[i] != &own) total = combine(total, lanes[i]->value);
    return total;
}

}  // namespace gputune

template <class T> T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
    return gputune::shuffle(value, gputune::lane() / width * width + (source & (width - 1)), mask);
}
// It may read from an earlier group of `width` lanes, but not from a later one.
template <class T> T __shfl_xor_sync(unsigned mask, T value, int flipped, int width = 32) {
    const int lane = gputune::lane(), source = (lane ^ flipped) & 31;
    return gputune::shuffle(value, source / width > lane / width ? lane : source, mask);
}
template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
    const int lane = gputune::lane(), step = delta & 31;
    return gputune::shuffle(value, lane % width + step < width ? lane + step : lane, mask);
}
template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
    const int lane = gputune::lane(), step = delta & 31;
    return gputune::shuffle(value, lane % width >= step ? lane - step : lane, mask);
}

inline void __syncwarp(unsigned mask = ~0u) { gputune::runtime->masked_operation(mask, [](void* const*) {}, &mask); }

inline unsigned __ballot_sync(unsigned mask, int predicate) {
    return gputune::Exchange<bool, unsigned>{predicate != 0}.among<gputune::true_lanes>(mask);
}
inline int __any_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }

#ifdef GPUTUNE_ORDINARY
inline int __all_sync(unsigned mask, int predicate) { return __ballot_sync(mask, !predicate) == 0; }
inline int __uni_sync(unsigned mask, int predicate) { return __all_sync(mask, predicate) | __all_sync(mask, !predicate); }

template <class T> unsigned __match_any_sync(unsigned mask, T value) {
    return gputune::Exchange<T, unsigned>{value}.template among<gputune::equal_lanes<T>>(mask);
}
template <class T> unsigned __match_all_sync(unsigned mask, T value, int* all_equal) {
    const unsigned equal = __match_any_sync(mask, value);
    *all_equal = equal == __ballot_sync(mask, 1);
    return *all_equal ? mask : 0;
}
// The lanes that have come to this line.
inline unsigned __activemask(int line = __builtin_LINE()) { return __match_any_sync(0, line); }

#define GPUTUNE_REDUCTION(name, expression)                                                               \
    template <class T> T gputune_##name(T a, T b) { return expression; }                                  \
    template <class T> T __reduce_##name##_sync(unsigned mask, T value) {                                 \
        return gputune::Exchange<T, T>{value}.template among<gputune::over_lanes<T, gputune_##name<T>>>(mask); \
    }
GPUTUNE_REDUCTION(add, a + b) GPUTUNE_REDUCTION(min, min(a, b)) GPUTUNE_REDUCTION(max, max(a, b))
template <class T> T gputune_both(T a, T b) { return a & b; }
template <class T> T gputune_either(T a, T b) { return a | b; }
template <class T> T gputune_just_one(T a, T b) { return a ^ b; }
#define GPUTUNE_BITWISE(name, combine)                                                                    \
    inline unsigned name(unsigned mask, unsigned value) {                                                 \
        return gputune::Exchange<unsigned, unsigned>{value}.among<gputune::over_lanes<unsigned, combine>>(mask); \
    }
GPUTUNE_BITWISE(__reduce_and_sync, gputune_both) GPUTUNE_BITWISE(__reduce_or_sync, gputune_either)
GPUTUNE_BITWISE(__reduce_xor_sync, gputune_just_one)

inline int __syncthreads_count(int predicate) {
    static int count;
    __syncthreads();  // an earlier count may still be being read
    count = 0;
    __syncthreads();
    count += predicate != 0;
    __syncthreads();
    return count;
}
inline int __syncthreads_or(int predicate) { return __syncthreads_count(predicate) != 0; }
inline int __syncthreads_and(int predicate) { return __syncthreads_count(!predicate) == 0; }
#endif
