// The element type float16.
#include "cores/halves.cuh"

using scalar_t = f16;
