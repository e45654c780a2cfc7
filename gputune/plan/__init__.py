"""A graph becomes buffers and launches."""
