"""What kernels are built with and run on: NVRTC, the compile cache, CuPy, and the CPU."""
