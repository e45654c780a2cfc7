"""Whole models, with their kernels on the CPU, and the checkpoint planner."""
