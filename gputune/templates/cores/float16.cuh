// The element type float16.
#include "cores/half.cuh"

using scalar_t = f16;
#include "cores/halves.cuh"
