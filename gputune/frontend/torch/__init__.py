"""Reads a PyTorch module into the graph."""
