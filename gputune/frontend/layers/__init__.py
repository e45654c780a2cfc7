"""Lists of layers: the built-in networks, and files in CSV."""
