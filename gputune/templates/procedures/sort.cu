// Each block sorts a run of RUN keys with a bitonic network, and writes the KEPT smallest.
#include "cores/hardware.cuh"

using Key = unsigned long long;
static_assert((RUN & (RUN - 1)) == 0 && KEPT <= RUN, "a run is a power of two");

extern "C" __global__ void __launch_bounds__(THREADS) ENTRY(PARAMETERS) {
    Key* run = reinterpret_cast<Key*>(dynamic_shared());
    const long long block = blockIdx.x;
    for (int at = threadIdx.x; at < RUN; at += THREADS) store(run + at, load<Key>(keys + block * RUN + at));
    for (int size = 2; size <= RUN; size *= 2)
        for (int gap = size / 2; gap; gap /= 2) {
            __syncthreads();
            for (int pair = threadIdx.x; pair < RUN / 2; pair += THREADS) {
                const int low = 2 * pair - (pair & (gap - 1));
                const Key a = load<Key>(run + low), b = load<Key>(run + low + gap);
                const bool swaps = (a > b) == ((low & size) == 0);
                store(run + low, b, swaps);
                store(run + low + gap, a, swaps);
            }
        }
    __syncthreads();
    for (int at = threadIdx.x; at < KEPT; at += THREADS) store(y + block * KEPT + at, load<Key>(run + at));
}
