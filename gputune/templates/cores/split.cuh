// Adds up the shares of a split depth, always in the same order, so that every call gives the same bits.
// The shares travel as they lie in registers: all that hold one have the same layout.
#include "cores/hardware_blocks.cuh"
#include "cores/warp.cuh"

template <class WarpCore>
struct Shares {
    static constexpr int VEC = run_of(WarpCore::SUMS), VECS = WarpCore::SUMS / VEC;
    static constexpr int SIZE = VECS * SLICE_THREADS;  // the vectors in one share
    using Vector = Vec<float, VEC>;

    WarpCore& core;

    DEVICE Vector vector(int i) const {
        Vector sums;
        UNROLL for (int v = 0; v < VEC; ++v) sums.set(v, core.sum(i * VEC + v));
        return sums;
    }

    DEVICE void add(int i, const Vector& sums) const {
        UNROLL for (int v = 0; v < VEC; ++v) core.sum(i * VEC + v) += sums.get(v);
    }

    // The block's first slice gets the total.
    DEVICE void add_slices() const {
        static_assert((SPLIT_WARPS - 1) * SIZE * sizeof(Vector) <= SHARED_BYTES, "the launch must cover the shares");
        Vector* own = reinterpret_cast<Vector*>(dynamic_shared()) + threadIdx.x % SLICE_THREADS;
        const int slice = threadIdx.x / SLICE_THREADS;
        __syncthreads();  // the slices are done with the operands
        UNROLL for (int i = 0; i < VECS; ++i) store(own + (slice - 1) * SIZE + i * SLICE_THREADS, vector(i), slice > 0);
        __syncthreads();  // the slices' shares are stored
        if (slice > 0) return;
        UNROLL for (int other = 0; other < SPLIT_WARPS - 1; ++other)
            UNROLL for (int i = 0; i < VECS; ++i) add(i, load<Vector>(own + other * SIZE + i * SLICE_THREADS));
    }

    static DEVICE Vector* own_in(float* partials) {
        return reinterpret_cast<Vector*>(partials) + index_t(Task().split_tile()) * (SPLIT_K * SIZE) + threadIdx.x;
    }

    // Hand in this block's share. Returns whether it is the last of its tile to do so.
    DEVICE bool hand_in(float* partials, unsigned* arrivals) const {
        if (in_first_slice()) {
            Vector* own = own_in(partials) + uindex_t(Task().share) * SIZE;
            UNROLL for (int i = 0; i < VECS; ++i) store_for_others(own + i * SLICE_THREADS, vector(i));
            device_fence();  // the share, before the arrival
        }
        __syncthreads();  // the whole share is out
        if (threadIdx.x == 0) {
            const bool last = arrive(arrivals + Task().split_tile(), SPLIT_K);
            device_fence();  // the arrival, before reading the others' shares
            store(dynamic_shared(), int(last));
        }
        __syncthreads();  // the verdict is in
        return warp_agrees(load<int>(dynamic_shared()));
    }

    // Its own share is read back too, or the order would depend on which block came last.
    DEVICE void add_blocks(float* partials) const {
        if (!in_first_slice()) return;
        UNROLL for (int i = 0; i < WarpCore::SUMS; ++i) core.sum(i) = 0.0f;
        _Pragma("unroll 3") for (int first = 0; first < SPLIT_K; first += SHARES_AT_ONCE) {
            const Vector* own = own_in(partials) + first * SIZE;
            UNROLL for (int split = 0; split < SHARES_AT_ONCE; ++split)
                UNROLL for (int i = 0; i < VECS; ++i)
                    add(i, load_from_others<Vector>(own + split * SIZE + i * SLICE_THREADS));
        }
    }
};
