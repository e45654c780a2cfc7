// Greedy non-maximum suppression. A block takes one class of one image, and its candidates in order, a thread for each.
// It writes the numbers of the boxes that it keeps, and -1 up to MOST.
#include "cores/hardware.cuh"

// Its lower corner, and its upper one.
DEVICE float4 corners(const float* from) {
    const float4 box = load<float4>(from);
    if (CENTRED) return make_float4(box.x - box.z / 2, box.y - box.w / 2, box.x + box.z / 2, box.y + box.w / 2);
    return make_float4(fminf(box.x, box.z), fminf(box.y, box.w), fmaxf(box.x, box.z), fmaxf(box.y, box.w));
}

DEVICE bool overlaps(float4 a, float4 b, float threshold) {
    const float width = fminf(a.z, b.z) - fmaxf(a.x, b.x), height = fminf(a.w, b.w) - fmaxf(a.y, b.y);
    const float both = width * height, either = (a.z - a.x) * (a.w - a.y) + (b.z - b.x) * (b.w - b.y) - both;
    return width > 0 && height > 0 && both / either > threshold;
}

extern "C" __global__ void __launch_bounds__(THREADS) ENTRY(PARAMETERS) {
    float4* tile = reinterpret_cast<float4*>(dynamic_shared());
    int* alive = reinterpret_cast<int*>(tile + THREADS);
    const long long block = blockIdx.x;
    const float* own_boxes = boxes + block / classes * length * 4;
    long long* kept = y + block * MOST;
    const long long count = min(load<long long>(candidates + block), length);
    const long long wanted = min(load<long long>(limit), (long long)MOST);
    const float threshold = load<float>(overlap);

    int found = 0;
    for (long long first = 0; first < count && found < wanted; first += THREADS) {
        // Against the boxes of earlier tiles.
        bool is_alive = first + threadIdx.x < count;
        const long long own = min(load<long long>(order + block * length + first + threadIdx.x, is_alive), length - 1);
        const float4 box = corners(own_boxes + own * 4);
        for (int at = 0; at < found && is_alive; ++at)
            is_alive = !overlaps(box, corners(own_boxes + load<long long>(kept + at) * 4), threshold);
        store(tile + threadIdx.x, box);
        store(alive + threadIdx.x, int(is_alive));
        __syncthreads();

        // Each box that is still alive at its turn is kept, and suppresses later ones.
        for (int at = 0; at < THREADS && found < wanted; ++at) {
            if (!load<int>(alive + at)) continue;
            store(kept + found++, own, threadIdx.x == at);
            store(alive + threadIdx.x, 0, threadIdx.x > at && overlaps(box, load<float4>(tile + at), threshold));
            __syncthreads();
        }
        __syncthreads();  // others may still be reading the tile
    }
    for (int at = found + threadIdx.x; at < MOST; at += THREADS) store(kept + at, -1ll);
}
