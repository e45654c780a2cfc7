"""Runs CUDA source on the CPU, more strictly than a GPU would."""
