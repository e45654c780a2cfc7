"""The CUDA of the operators whose threads work together: `plan/generated/procedures.py` launches it."""
