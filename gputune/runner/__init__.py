"""Compiles, checks and times kernels."""
