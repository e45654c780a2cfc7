// A float16 number.
#include "cores/hardware_half.cuh"

struct f16 { unsigned short bits; };
