// The element type float32.
using scalar_t = float;
