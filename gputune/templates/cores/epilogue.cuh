// y = activation(sum + bias + residual), in float32, rounded once.
#include "cores/common.cuh"

#if HAS_BIAS
#define BIAS_PARAM const scalar_t* __restrict__ bias,
#define BIAS_ARG bias
#else
#define BIAS_PARAM
#define BIAS_ARG nullptr
#endif

#if HAS_RESIDUAL
#define RESIDUAL_PARAM const scalar_t* __restrict__ residual,
#define RESIDUAL_ARG residual
#else
#define RESIDUAL_PARAM
#define RESIDUAL_ARG nullptr
#endif

// The last parameters of a kernel that writes y, and the Epilogue that they make.
#define EPILOGUE_PARAMS BIAS_PARAM RESIDUAL_PARAM scalar_t* __restrict__ y
#define EPILOGUE Epilogue{BIAS_ARG, RESIDUAL_ARG, y}

DEVICE float activate(float v) { return ACTIVATION; }

struct Epilogue {
    const scalar_t* bias;
    const scalar_t* residual;
    scalar_t* y;

    // Finish N neighbours in y: consecutive channels if ALONG_CHANNELS, or else all of one channel.
    template <int N, bool ALONG_CHANNELS>
    DEVICE void write(index_t offset, index_t channel, const float* sums) const {
        constexpr int BIASES = ALONG_CHANNELS ? N : 1;
        const auto biases = HAS_BIAS ? load<Vec<scalar_t, BIASES>>(bias + channel) : Vec<scalar_t, BIASES>{};
        const auto skipped = HAS_RESIDUAL ? load<Vec<scalar_t, N>>(residual + offset) : Vec<scalar_t, N>{};
        Vec<scalar_t, N> result = {};
        UNROLL for (int i = 0; i < N; ++i) {
            float value = sums[i];
            if (HAS_BIAS) value += biases.get(i % BIASES);
            if (HAS_RESIDUAL) value += skipped.get(i);
            result.set(i, activate(value));
        }
        store(y + offset, result);
    }
};
