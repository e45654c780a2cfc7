// Host twins of templates/cores/hardware_blocks.cuh. They are part of twins.h.
//
// Blocks run one after another here, so a missing fence could never show in a result. The order is enforced instead.
#pragma once

namespace gputune {

// Like all thread-local storage, it is filled with 0xff before each block; 1 means yes.
struct Handover { char unfenced[1024], arrived, may_read; };
static __thread Handover handover;

inline int thread_number() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }

}  // namespace gputune

template <class T>
inline void store_for_others(void* to, const T& value, int line = __builtin_LINE()) {
    if (gputune::handover.arrived == 1) gputune::runtime->fail("a store follows its block's arrival, in line", line);
    gputune::handover.unfenced[gputune::thread_number()] = 1;
    store(to, value, true, line);
}

template <class T>
inline T load_from_others(const void* from, int line = __builtin_LINE()) {
    if (gputune::handover.may_read != 1) gputune::runtime->fail("no fence follows the arrival before line", line);
    return load<T>(from, true, line);
}

inline void device_fence() {
    gputune::handover.unfenced[gputune::thread_number()] = 0;
    if (gputune::handover.arrived == 1) gputune::handover.may_read = 1;
}

inline bool arrive(unsigned* counter, unsigned count) {
    for (int thread = 0; thread < 1024; ++thread)
        if (gputune::handover.unfenced[thread] == 1)
            gputune::runtime->fail("a block arrives with no fence after the stores of thread", thread);
    gputune::handover.arrived = 1;
    const unsigned before = load<unsigned>(counter);
    store(counter, before >= count - 1 ? 0 : before + 1);
    return before == count - 1;
}
