"""`load` and its Library, through which users reach everything that runs kernels."""
