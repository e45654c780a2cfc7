// All the steps of an RNN, a GRU or an LSTM. A block takes one sequence in one direction, and keeps its state.
// `gates` has the inputs' share of each step's gates, in ONNX's order. `weights` is WAYS × HIDDEN × WIDTH.
// A block writes rows of HIDDEN: the last state, the last cell, and then each step's state.
#include "cores/hardware.cuh"

constexpr int WIDTH = GATES * HIDDEN;
constexpr bool IS_GRU = GATES == 3, IS_LSTM = GATES == 4, RESETS_FIRST = IS_GRU && !RESETS_LAST;

DEVICE float Sigmoid(float x) { return 1 / (1 + expf(-x)); }
DEVICE float Tanh(float x) { return tanhf(x); }
DEVICE float Relu(float x) { return x < 0 ? 0 : x; }
DEVICE float or_zero(const float* optional, long long at) { return optional ? load<float>(optional + at) : 0; }

// The state's share of the gates from `first` to `last`.
DEVICE void multiply(float* sums, const float* state, const float* matrix, const float* offsets, int first, int last) {
    __syncthreads();
    for (int gate = first + threadIdx.x; gate < last; gate += THREADS) {
        float sum = or_zero(offsets, gate);
        _Pragma("unroll 16") for (int at = 0; at < HIDDEN; ++at)
            sum = fmaf(load<float>(state + at), load<float>(matrix + at * WIDTH + gate), sum);
        store(sums + gate, sum);
    }
    __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS) ENTRY(PARAMETERS) {
    // A GRU has no cell, and keeps its state after the reset there.
    float *state = reinterpret_cast<float*>(dynamic_shared()), *cell = state + HIDDEN, *sums = cell + HIDDEN;
    const long long block = blockIdx.x, sequence = block / WAYS, way = block % WAYS;
    const long long length = lengths ? max(0ll, min(load<long long>(lengths + sequence), steps)) : steps;
    const float *matrix = weights + way * HIDDEN * WIDTH, *offsets = bias ? bias + way * WIDTH : nullptr;
    float* rows = y + block * (steps + 2) * HIDDEN;

    for (int at = threadIdx.x; at < HIDDEN; at += THREADS) {
        const long long own = (way * (gridDim.x / WAYS) + sequence) * HIDDEN + at;
        store(state + at, or_zero(first_state, own));
        store(cell + at, or_zero(first_cell, own));
    }
    for (long long done = 0; done < length; ++done) {
        const long long step = REVERSED || way ? length - 1 - done : done;
        const float* given = gates + (step * gridDim.x + block) * WIDTH;
        const auto gate = [&](int at) { return load<float>(given + at) + load<float>(sums + at); };
        multiply(sums, state, matrix, offsets, 0, RESETS_FIRST ? 2 * HIDDEN : WIDTH);
        if constexpr (RESETS_FIRST) {
            for (int at = threadIdx.x; at < HIDDEN; at += THREADS)
                store(cell + at, FIRST(gate(HIDDEN + at)) * load<float>(state + at));
            multiply(sums, cell, matrix, offsets, 2 * HIDDEN, WIDTH);
        }
        for (int at = threadIdx.x; at < HIDDEN; at += THREADS) {
            float next;
            if constexpr (IS_LSTM) {
                const auto peeping = [&](int which, float seen) {
                    return FIRST(gate(which * HIDDEN + at) + or_zero(peepholes, (way * 3 + which) * HIDDEN + at) * seen);
                };
                const float old = load<float>(cell + at);
                const float kept = peeping(2, old) * old + peeping(0, old) * SECOND(gate(3 * HIDDEN + at));
                store(cell + at, kept);
                next = peeping(1, kept) * THIRD(kept);
            } else if constexpr (IS_GRU) {
                const float update = FIRST(gate(at)), reset = RESETS_LAST ? FIRST(gate(HIDDEN + at)) : 1;
                const float fresh = SECOND(load<float>(given + 2 * HIDDEN + at) + reset * load<float>(sums + 2 * HIDDEN + at));
                next = (1 - update) * fresh + update * load<float>(state + at);
            } else
                next = FIRST(gate(at));
            store(state + at, next);
            store(rows + (step + 2) * HIDDEN + at, next);
        }
    }
    for (int at = threadIdx.x; at < HIDDEN; at += THREADS) {
        store(rows + at, length ? load<float>(state + at) : 0.0f);
        store(rows + HIDDEN + at, length ? load<float>(cell + at) : 0.0f);
        for (long long step = length; step < steps; ++step) store(rows + (step + 2) * HIDDEN + at, 0.0f);
    }
}
