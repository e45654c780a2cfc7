"""Records become kernels: the lookup, the check on first use, and calls."""
