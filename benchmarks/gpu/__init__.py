"""What gpu_check.py runs on a GPU, and walks through the GPU path over the stand-in."""
