// Atomic operations. Only one fiber runs at a time, so plain accesses do.
#pragma once

template <class T> struct gputune_same { using type = T; };
// One that changes nothing is a read, with which a user's thread may be waiting for another.
template <class T> T gputune_fetched(const T* at, T old) {
#ifdef GPUTUNE_ORDINARY
    if (!__builtin_memcmp(at, &old, sizeof old)) gputune::runtime->volatile_access(at, false);
#endif
    return old;
}
#define GPUTUNE_SCOPED(name, expression)                                       \
    template <class T> T name(T* to, typename gputune_same<T>::type value) {   \
        const T old = *to;                                                     \
        *to = expression;                                                      \
        return gputune_fetched(to, old);                                       \
    }
#define GPUTUNE_ATOMIC(name, expression) \
    GPUTUNE_SCOPED(name, expression) GPUTUNE_SCOPED(name##_block, expression) GPUTUNE_SCOPED(name##_system, expression)

GPUTUNE_ATOMIC(atomicAdd, old + value)
GPUTUNE_ATOMIC(atomicSub, old - value)
GPUTUNE_ATOMIC(atomicExch, value)
GPUTUNE_ATOMIC(atomicMin, min(old, value))
GPUTUNE_ATOMIC(atomicMax, max(old, value))
GPUTUNE_ATOMIC(atomicAnd, old & value)
GPUTUNE_ATOMIC(atomicOr, old | value)
GPUTUNE_ATOMIC(atomicXor, old ^ value)
GPUTUNE_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
GPUTUNE_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)

template <class T> T atomicCAS(T* to, typename gputune_same<T>::type expected, typename gputune_same<T>::type value) {
    const T old = *to;
    if (old == expected) *to = value;
    return gputune_fetched(to, old);
}
#define atomicCAS_block atomicCAS
#define atomicCAS_system atomicCAS
