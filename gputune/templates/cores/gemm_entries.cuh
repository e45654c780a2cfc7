// The entry points of an operator that is one matrix product. It defines OperandA, OperandB and Output.
#include "cores/split.cuh"

#if SPLITS_K
#define SPLIT_PARAMS float* partials, unsigned* arrivals,

// Scratch may hold anything at first. The product leaves the counters at zero.
extern "C" __global__ void __launch_bounds__(FLAT_THREADS) ENTRY(_clear)(unsigned* arrivals) {
    const index_t index = global_thread_idx<FLAT_THREADS>();
    store(arrivals + index, 0u, index < GROUPS * BLOCKS_M * BLOCKS_N - WHOLE_TILES);
}
#else
#define SPLIT_PARAMS
#endif

#if SCALED
#define EXTENT_PARAMS const unsigned* extents_a, const unsigned* extents_b,

extern "C" __global__ void __launch_bounds__(FLAT_THREADS)
ENTRY(_extents_a)(const scalar_t* __restrict__ a, unsigned* __restrict__ extents A_SCAN_PARAMS) {
    find_extents<A_LENGTH, A_INNER, A_SCAN_VEC, A_CHUNKS>(a, extents, A_OUTER_NOW);
}

extern "C" __global__ void __launch_bounds__(FLAT_THREADS)
ENTRY(_extents_b)(const scalar_t* __restrict__ b, unsigned* __restrict__ extents B_SCAN_PARAMS) {
    find_extents<B_LENGTH, B_INNER, B_SCAN_VEC, B_CHUNKS>(b, extents, B_OUTER_NOW);
}
#else
#define EXTENT_PARAMS
#endif

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
ENTRY()(const scalar_t* __restrict__ a, WEIGHT_PARAMS EXTENT_PARAMS SPLIT_PARAMS EPILOGUE_PARAMS SIZE_PARAMS) {
    using WarpCore = Pipeline<OperandA, OperandB>::WarpCore;
#if IMAGE_VARIES
    BlockCorner corner = block_corner(M_NOW, N_NOW);
    corner.group.image = IMAGE_NOW;
#else
    const BlockCorner corner = block_corner(M_NOW, N_NOW);
#endif
    Pipeline<OperandA, OperandB> pipeline(a, WEIGHTS, corner);
    Writer<Output, WarpCore> writer(pipeline.core, corner, EPILOGUE);
    const Shares<WarpCore> shares{pipeline.core};

    if (READS_EARLY) writer.read_batch(0);
    pipeline.start();
#if SCALED
    const Scaling<OperandA, OperandB, decltype(pipeline)::TileA::ROWS> scaling{a, w, corner};
    scaling.prepare(extents_a, extents_b);
#endif
    pipeline.run();
    if constexpr (SPLIT_WARPS > 1) shares.add_slices();
#if SPLITS_K
    if (Task().is_split && !shares.hand_in(partials, arrivals)) return;
#endif
    if (!READS_EARLY && !GATHERS) writer.read_batch(0);
#if SPLITS_K
    if (Task().is_split) shares.add_blocks(partials);
#endif
#if SCALED
    if (SPLIT_WARPS == 1 || warp_agrees(in_first_slice())) scaling.restore(pipeline.core);
#endif
    writer.write();
}
