"""The kernels' machine code, and what a range of sizes costs."""
