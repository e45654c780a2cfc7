"""Strategies that propose configs, and the cost model that ranks them. They know spaces, not CUDA."""
