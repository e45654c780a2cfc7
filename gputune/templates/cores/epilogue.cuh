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

// What is added to N neighbours in y: consecutive channels if ALONG_CHANNELS, or else all of one channel.
template <int N, bool ALONG_CHANNELS>
struct Addends {
    Vec<scalar_t, ALONG_CHANNELS ? N : 1> biases;
    Vec<scalar_t, N> skipped;
};

// Reading is apart from writing, so that a kernel can ask for the addends long before it has the sums.
struct Epilogue {
    const scalar_t* bias;
    const scalar_t* residual;
    scalar_t* y;

    // The channel must exist, even where the outputs do not.
    template <int N, bool ALONG_CHANNELS>
    DEVICE Addends<N, ALONG_CHANNELS> read(index_t offset, index_t channel, bool exists = true) const {
        Addends<N, ALONG_CHANNELS> addends = {};
        if (HAS_BIAS) addends.biases = load<decltype(addends.biases)>(bias + channel);
        if (HAS_RESIDUAL) addends.skipped = load<Vec<scalar_t, N>>(residual + offset, exists);
        return addends;
    }

    // bias_of(i, bias) may give output i another bias than the one that was read.
    template <int N, bool ALONG_CHANNELS, class BiasOf>
    DEVICE void write(index_t offset, const float* sums, const Addends<N, ALONG_CHANNELS>& addends, bool exists,
                      BiasOf bias_of) const {
        Vec<scalar_t, N> result = {};
        UNROLL for (int i = 0; i < N; ++i) {
            float value = sums[i];
            if (HAS_BIAS) value += bias_of(i, addends.biases.get(ALONG_CHANNELS ? i : 0));
            if (HAS_RESIDUAL) value += addends.skipped.get(i);
            result.set(i, activate(value));
        }
        store(y + offset, result, exists);
    }

    template <int N, bool ALONG_CHANNELS>
    DEVICE void write(index_t offset, const float* sums, const Addends<N, ALONG_CHANNELS>& addends,
                      bool exists = true) const {
        write(offset, sums, addends, exists, [](int, float bias) { return bias; });
    }
};
