// The entry points of an operator that is one matrix product. It defines OperandA, OperandB and finish().

#if SPLITS_K

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
ENTRY()(const scalar_t* __restrict__ a, const scalar_t* __restrict__ b, float* __restrict__ partials) {
    multiply_tile_into<OperandA, OperandB>(a, b, partials);
}

// Adding the shares in a fixed order, with no atomics, gives the same bits on every call.
extern "C" __global__ void __launch_bounds__(FLAT_THREADS)
ENTRY(_reduce)(const float* __restrict__ partials, EPILOGUE_PARAMS) {
    index_t index = global_thread_idx<FLAT_THREADS>() * WRITE_VEC;
    if (index >= GROUPS * M * N) return;
    float sums[WRITE_VEC] = {};
    UNROLL for (int split = 0; split < SPLIT_K; ++split) {
        const auto share = load<Vec<float, WRITE_VEC>>(partials + split * (GROUPS * M * N) + index);
        UNROLL for (int i = 0; i < WRITE_VEC; ++i) sums[i] += share.get(i);
    }
    const index_t n = pop_digit<N>(index), m = pop_digit<M>(index);
    finish(EPILOGUE, index, m, n, sums);
}

#else

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
ENTRY()(const scalar_t* __restrict__ a, const scalar_t* __restrict__ b, EPILOGUE_PARAMS) {
    multiply_tile<OperandA, OperandB>(a, b, [&](index_t group, index_t m, index_t n, const float* sums) {
        finish(EPILOGUE, group, m, n, sums);
    });
}

#endif
